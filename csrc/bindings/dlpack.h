// The part of the DLPack 1.3 ABI through which tensors are read, declared from its specification.
#pragma once

#include <cstdint>

namespace numguard::dlpack {

enum DeviceType : int32_t { kCpu = 1, kCuda = 2, kCudaHost = 3 };

enum TypeCode : uint8_t {
  kInt = 0,
  kUInt = 1,
  kFloat = 2,
  kBFloat = 4,
  kComplex = 5,
  kBool = 6,
  kE4M3 = 10,
  kE4M3NoNegativeZero = 11,
  kE5M2 = 12,
  kE5M2NoNegativeZero = 13,
  kE8M0 = 14,
};

struct Tensor {
  void* data;
  DeviceType device_type;
  int32_t device_id;
  int32_t ndim;
  TypeCode code;
  uint8_t bits;
  uint16_t lanes;
  const int64_t* shape;
  const int64_t* strides;  // in elements
  uint64_t byte_offset;
};

// Both functions return 0, or set a Python error.
struct ExchangeTable {
  uint32_t major_version, minor_version;
  const void* older_table;
  const void* unused[3];
  int (*describe)(void* python_object, Tensor* out);
  int (*current_stream)(DeviceType device_type, int32_t device_id, void** out);
};

}  // namespace numguard::dlpack
