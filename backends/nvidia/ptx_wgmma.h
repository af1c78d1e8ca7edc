// wgmma for every width. Inline PTX must spell out each register, hence the tables.
#pragma once

namespace pk::isa {

// d (64 x N) = a b + (Add ? d : 0), over 32 bytes of K. Shared operands are given by descriptors.
template <int N> struct Wgmma;

#define PK_TEXT_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define PK_TEXT_32 PK_TEXT_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define PK_TEXT_48 PK_TEXT_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define PK_TEXT_64 PK_TEXT_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define PK_TEXT_80 PK_TEXT_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define PK_TEXT_96 PK_TEXT_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define PK_TEXT_112 PK_TEXT_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define PK_TEXT_128 PK_TEXT_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define PK_TEXT_144 PK_TEXT_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define PK_TEXT_160 PK_TEXT_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define PK_TEXT_176 PK_TEXT_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define PK_TEXT_192 PK_TEXT_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define PK_TEXT_208 PK_TEXT_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define PK_TEXT_224 PK_TEXT_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define PK_TEXT_240 PK_TEXT_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define PK_TEXT_256 PK_TEXT_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define PK_BLOCK(c, i) \
  c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3]), c(d[i + 4]), c(d[i + 5]), c(d[i + 6]), c(d[i + 7])
#define PK_SUMS_16(c) PK_BLOCK(c, 0)
#define PK_SUMS_32(c) PK_SUMS_16(c), PK_BLOCK(c, 8)
#define PK_SUMS_48(c) PK_SUMS_32(c), PK_BLOCK(c, 16)
#define PK_SUMS_64(c) PK_SUMS_48(c), PK_BLOCK(c, 24)
#define PK_SUMS_80(c) PK_SUMS_64(c), PK_BLOCK(c, 32)
#define PK_SUMS_96(c) PK_SUMS_80(c), PK_BLOCK(c, 40)
#define PK_SUMS_112(c) PK_SUMS_96(c), PK_BLOCK(c, 48)
#define PK_SUMS_128(c) PK_SUMS_112(c), PK_BLOCK(c, 56)
#define PK_SUMS_144(c) PK_SUMS_128(c), PK_BLOCK(c, 64)
#define PK_SUMS_160(c) PK_SUMS_144(c), PK_BLOCK(c, 72)
#define PK_SUMS_176(c) PK_SUMS_160(c), PK_BLOCK(c, 80)
#define PK_SUMS_192(c) PK_SUMS_176(c), PK_BLOCK(c, 88)
#define PK_SUMS_208(c) PK_SUMS_192(c), PK_BLOCK(c, 96)
#define PK_SUMS_224(c) PK_SUMS_208(c), PK_BLOCK(c, 104)
#define PK_SUMS_240(c) PK_SUMS_224(c), PK_BLOCK(c, 112)
#define PK_SUMS_256(c) PK_SUMS_240(c), PK_BLOCK(c, 120)

#define PK_ISSUE(N, types, c, operands, ...)                                                             \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N types " {" PK_TEXT_##N "}, " operands ";" \
               : PK_SUMS_##N(c) : __VA_ARGS__)

// p0 to p6 are the numbers of the operands that follow the sums.
#define PK_WGMMA(N, p0, p1, p2, p3, p4, p5, p6)                                                              \
  template <> struct Wgmma<N> {                                                                              \
    template <Input Type, int Add, int TransposeA, int TransposeB, class Total>                              \
    static PK_DEVICE void from_shared(Total* d, uint64 a, uint64 b) {                                        \
      PK_EACH_TYPE(N, "%" #p0 ", %" #p1 ", %" #p2, ", 1, 1, %" #p3 ", %" #p4, "l"(a), "l"(b), "n"(Add),      \
                   "n"(TransposeA), "n"(TransposeB))                                                         \
    }                                                                                                        \
    template <Input Type, int Add, int TransposeB, class Total>                                              \
    static PK_DEVICE void from_registers(Total* d, const uint32* a, uint64 b) {                              \
      PK_EACH_TYPE(N, "{%" #p0 ", %" #p1 ", %" #p2 ", %" #p3 "}, %" #p4 ", %" #p5, ", 1, 1, %" #p6,          \
                   "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(Add), "n"(TransposeB))            \
    }                                                                                                        \
  };

#define PK_EACH_TYPE(N, operands, float_options, ...)                                                          \
  if constexpr (Type == Input::f16) PK_ISSUE(N, "k16.f32.f16.f16", "+f", operands float_options, __VA_ARGS__); \
  else if constexpr (Type == Input::bf16)                                                                      \
    PK_ISSUE(N, "k16.f32.bf16.bf16", "+f", operands float_options, __VA_ARGS__);                               \
  else PK_ISSUE(N, "k32.s32.s8.s8", "+r", operands, __VA_ARGS__);

PK_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
PK_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
PK_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
PK_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
PK_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
PK_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
PK_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
PK_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
PK_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
PK_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
PK_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
PK_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
PK_WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
PK_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
PK_WGMMA(240, 120, 121, 122, 123, 124, 125, 126)
PK_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)

}  // namespace pk::isa
