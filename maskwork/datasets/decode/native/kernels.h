/* What the module exposes. None of these touches Python, so they run without the interpreter's lock. */

#pragma once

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
#define INLINE static inline __attribute__((always_inline))

/* RGB bytes. A row's pixels are adjacent, and rows may lie anywhere. */
typedef struct {
    uint8_t *data;
    ptrdiff_t height, width, stride;
} Pixels;

/* Each fills `to`. Those with a result return false when memory runs out. */
AVX2 bool resize(Pixels from, Pixels to);
AVX2 void mirror(Pixels from, Pixels to);
AVX2 bool warp(Pixels from, Pixels to, const double matrix[6], const uint8_t fill[3]);
#endif
