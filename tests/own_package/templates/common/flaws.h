#pragma once

enum Flaw {
  kNone,
  kSkipsTheLastRow,
  kWritesPastTheEnd,
  kReadsPastTheEnd,
  kChangesItsInput,
  kIsSlightlyOff,
  kHasAWrongGradient,
  kAssumes32Lanes,
  kLacksABarrier,
};
