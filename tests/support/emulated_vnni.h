// Included before the kernel's source, this lets its VNNI paths run on any processor with AVX2.
// The two instructions are written out as Intel's manual defines them.
#include <immintrin.h>

#include <cstdint>
#include <cstring>

template <class Left, class Right, class Vector>
Vector emulated_dot(Vector sums, Vector left, Vector right) {
    int32_t lanes[sizeof(Vector) / 4];
    Left a[sizeof(Vector) / sizeof(Left)];
    Right b[sizeof(Vector) / sizeof(Right)];
    std::memcpy(lanes, &sums, sizeof lanes), std::memcpy(a, &left, sizeof a), std::memcpy(b, &right, sizeof b);
    for (size_t i = 0; i < sizeof a / sizeof(Left); ++i) lanes[i * sizeof(Left) / 4] += int32_t(a[i]) * b[i];
    std::memcpy(&sums, lanes, sizeof lanes);
    return sums;
}

#if EMULATED_BITS == 512
#define __AVX512VNNI__ 1
#define _mm512_dpbusd_epi32 emulated_dot<uint8_t, int8_t>
#define _mm512_dpwssd_epi32 emulated_dot<int16_t, int16_t>
#else
#define __AVXVNNI__ 1
#undef _mm256_dpbusd_avx_epi32
#undef _mm256_dpwssd_avx_epi32
#define _mm256_dpbusd_avx_epi32 emulated_dot<uint8_t, int8_t>
#define _mm256_dpwssd_avx_epi32 emulated_dot<int16_t, int16_t>
#endif
