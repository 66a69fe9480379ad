"""From the class that a user writes to kernel code: parse it, trace it, schedule it, spell it."""
