/* What the module exposes. None of these touches Python, so they run without the interpreter's lock. */

#pragma once

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    int top, left, height, width;
} Box;

/* A JPEG of the coded units that cover `box`, which is widened to them. The caller frees it. NULL for a file that is
   not a plain one in a single scan, for a damaged one, and when memory runs out. */
uint8_t *cut_jpeg(const uint8_t *data, size_t size, Box *box, size_t *cut_size);

#ifdef __x86_64__
#define AVX2 __attribute__((target("avx2")))
#define F16C __attribute__((target("avx2,fma,f16c"))) /* every processor with the first two has the third */
#define INLINE static inline __attribute__((always_inline))

/* RGB bytes. A row's pixels are adjacent, and rows may lie anywhere. */
typedef struct {
    uint8_t *data;
    ptrdiff_t height, width, stride;
} Pixels;

/* uint16 or float32 samples. A row's are adjacent, band by band, and need not be aligned. */
typedef struct {
    const char *data;
    ptrdiff_t height, width, bands, stride;
    bool is_float;
} Samples;

INLINE double cubic_weight(double x) {
    x = fabs(x);
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : 0;
}

/* Each fills `to`. Those with a result return false when memory runs out. */
AVX2 bool resize(Pixels from, Pixels to);
AVX2 void mirror(Pixels from, Pixels to);
AVX2 bool warp(Pixels from, Pixels to, const double matrix[6], const uint8_t fill[3]);
F16C bool levels(Samples from, const float *lows, const float *gains, uint16_t *to, ptrdiff_t height, ptrdiff_t width);
#endif
