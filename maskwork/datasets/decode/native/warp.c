/* Bicubic affine warps of RGB bytes. The arithmetic is Pillow's, in doubles, with a pixel's channels side by side. */

#include "kernels.h"

#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { BORDER = 2 }; /* repeated edge pixels, which are all that a tap can reach outside the picture */

typedef int16_t Pixel[4];

static ptrdiff_t clamp(ptrdiff_t at, ptrdiff_t length) { return at < 0 ? 0 : at < length ? at : length - 1; }

AVX2 static Pixel *with_border(Pixels from) {
    Pixel *all = malloc((from.height + 2 * BORDER) * (from.width + 2 * BORDER) * sizeof *all), *out = all;
    for (ptrdiff_t y = -BORDER; all && y < from.height + BORDER; y++) {
        const uint8_t *row = from.data + clamp(y, from.height) * from.stride;
        for (ptrdiff_t x = -BORDER; x < from.width + BORDER; x++, out++) {
            const uint8_t *pixel = row + 3 * clamp(x, from.width);
            uint64_t wide = pixel[0] | pixel[1] << 16 | (uint64_t)pixel[2] << 32;
            memcpy(out, &wide, sizeof *out);
        }
    }
    return all;
}

AVX2 INLINE __m256d value_of(const Pixel *pixel) {
    return _mm256_cvtepi32_pd(_mm_cvtepi16_epi32(_mm_loadl_epi64((const __m128i *)pixel)));
}

/* The cubic through b and c, at the share `t` of the way from one to the other. */
AVX2 INLINE __m256d cubic(__m256d a, __m256d b, __m256d c, __m256d d, double t) {
    return b + t * (c - a + t * (2 * (a - b) + c - d + t * (b - a - c + d)));
}

/* A shear or a translation leaves one coordinate whole, and then three of the four taps along it have no weight. */
AVX2 INLINE __m256d along_row(const Pixel *at, double t) {
    return t ? cubic(value_of(at - 1), value_of(at), value_of(at + 1), value_of(at + 2), t) : value_of(at);
}

AVX2 INLINE __m256d sample(const Pixel *at, ptrdiff_t stride, double across, double down) {
    if (!down)
        return along_row(at, across);
    return cubic(along_row(at - stride, across), along_row(at, across), along_row(at + stride, across),
                 along_row(at + 2 * stride, across), down);
}

AVX2 bool warp(Pixels from, Pixels to, const double matrix[6], const uint8_t fill[3]) {
    Pixel *source = with_border(from);
    if (!source)
        return false;
    ptrdiff_t stride = from.width + 2 * BORDER;
    const double m[] = {matrix[0], matrix[1], matrix[2], matrix[3], matrix[4], matrix[5]};
    for (ptrdiff_t row = 0; row < to.height; row++) {
        uint8_t *out = to.data + row * to.stride;
        for (ptrdiff_t column = 0; column < to.width; column++, out += 3) {
            double x = m[0] * (column + 0.5) + m[1] * (row + 0.5) + m[2];
            double y = m[3] * (column + 0.5) + m[4] * (row + 0.5) + m[5];
            if (!(0 <= x && x < from.width && 0 <= y && y < from.height)) {
                memcpy(out, fill, 3);
                continue;
            }
            double left = floor(x -= 0.5), top = floor(y -= 0.5);
            const Pixel *at = source + ((ptrdiff_t)top + BORDER) * stride + (ptrdiff_t)left + BORDER;
            __m128i whole = _mm256_cvttpd_epi32(sample(at, stride, x - left, y - top));
            int32_t bytes = _mm_cvtsi128_si32(_mm_packus_epi16(_mm_packs_epi32(whole, whole), whole));
            memcpy(out, &bytes, 3);
        }
    }
    free(source);
    return true;
}
#endif
