// Runs a package whose inputs are vectors of int64, such as ids and offsets, and prints its results.
//
//   run_package model.pt2 cpu 3,1,4 0,1,3
#include <ATen/ops/tensor.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iomanip>
#include <iostream>
#include <sstream>

#include "kernelgen_operators.h"

at::Tensor parse(const char* list) {
  std::vector<int64_t> numbers;
  std::istringstream items(list);
  for (std::string item; std::getline(items, item, ',');) numbers.push_back(std::stoll(item));
  return at::tensor(numbers, at::kLong);
}

int main(int count, char** words) try {
  if (count < 3) throw std::invalid_argument("usage: run_package PACKAGE DEVICE [INPUT...]");
  torch::inductor::AOTIModelPackageLoader model(words[1]);
  std::vector<at::Tensor> inputs;
  for (int at = 3; at < count; ++at) inputs.push_back(parse(words[at]).to(at::Device(words[2])));

  std::vector<at::Tensor> results = model.run(inputs);
  for (at::Tensor& each : results) each = each.cpu().to(at::kDouble).contiguous();
  // The copies have waited for the device, so any bad id has been reported by now.
  if (const char* error = kernelgen_error()) throw std::runtime_error(error);

  for (const at::Tensor& each : results) {
    for (int64_t at = 0; at < each.numel(); ++at) {
      std::cout << std::setprecision(9) << each.const_data_ptr<double>()[at] << ' ';
    }
    std::cout << '\n';
  }
} catch (const std::exception& error) {
  const char* cause = kernelgen_error();  // torch may say no more than that a call failed
  std::cerr << "error: " << (cause ? cause : error.what()) << '\n';
  return 1;
}
