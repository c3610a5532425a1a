/* Antialiased bicubic resizing, and mirroring, of RGB bytes.

   The arithmetic is that of torch's uint8 resize, so that the pixels do not depend on which of the two ran: along the
   rows first, with 16-bit weights, rounding to bytes after each pass. */

#include "kernels.h"

#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { SLACK = 32 }; /* bytes after a scratch row, which vectors may run into */

/* The weights along one axis. Every output has equally many, padded with zeros to a number of pairs. */
typedef struct {
    ptrdiff_t *firsts;
    int16_t *weights;
    ptrdiff_t pairs;
    int shift;
} Filter;

/* The inputs that count towards an output: how many, and the first. */
INLINE ptrdiff_t reach(double centre, double support, ptrdiff_t inputs, ptrdiff_t *first) {
    ptrdiff_t start = (ptrdiff_t)(centre - support + 0.5), end = (ptrdiff_t)(centre + support + 0.5);
    *first = start > 0 ? start : 0;
    return (end < inputs ? end : inputs) - *first;
}

/* Outputs are padded to a multiple of four with ones that have no weight. */
AVX2 static bool make_filter(Filter *filter, ptrdiff_t inputs, ptrdiff_t outputs) {
    double scale = (double)inputs / outputs, stretch = scale > 1 ? scale : 1, squeeze = 1 / stretch, largest = 0;
    if (!(filter->firsts = calloc(outputs + 3, sizeof *filter->firsts)))
        return false;
    ptrdiff_t taps = 2;
    for (ptrdiff_t i = 0; i < outputs; i++) {
        ptrdiff_t count = reach(scale * (i + 0.5), 2 * stretch, inputs, filter->firsts + i);
        taps = count > taps ? count + count % 2 : taps;
    }
    filter->pairs = taps / 2;
    filter->weights = calloc((outputs + 3) * taps, sizeof *filter->weights);
    double *exact = calloc(outputs * taps, sizeof *exact);
    if (!filter->weights || !exact) {
        free(exact);
        return false;
    }
    for (ptrdiff_t i = 0; i < outputs; i++) {
        double centre = scale * (i + 0.5), total = 0, *row = exact + i * taps;
        ptrdiff_t first, count = reach(centre, 2 * stretch, inputs, &first);
        for (ptrdiff_t j = 0; j < count; j++)
            total += row[j] = cubic_weight((j + first - centre + 0.5) * squeeze);
        for (ptrdiff_t j = 0; j < count; j++) {
            row[j] /= total;
            largest = row[j] > largest ? row[j] : largest;
        }
    }
    for (filter->shift = 0; filter->shift < 22 && largest * (2 << filter->shift) + 0.5 < 32768;)
        filter->shift++;
    for (ptrdiff_t i = 0; i < outputs * taps; i++)
        filter->weights[i] = (int)(exact[i] * (1 << filter->shift) + copysign(0.5, exact[i]));
    free(exact);
    return true;
}

AVX2 INLINE __m256i weigh(__m256i sums, __m256i pairs, const int16_t *two_weights) {
    int32_t both;
    memcpy(&both, two_weights, sizeof both);
    return _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi32(both)));
}

AVX2 INLINE __m256i to_bytes(const __m256i sums[4], int shift) {
    __m256i by = _mm256_set1_epi32(shift);
    return _mm256_packus_epi16(_mm256_packs_epi32(_mm256_srav_epi32(sums[0], by), _mm256_srav_epi32(sums[1], by)),
                               _mm256_packs_epi32(_mm256_srav_epi32(sums[2], by), _mm256_srav_epi32(sums[3], by)));
}

#define IN_BOTH_HALVES(...) _mm256_setr_epi8(__VA_ARGS__, __VA_ARGS__)

/* Two rows at once, one in each half of a vector. The second of each lies a stride after the first. */
AVX2 INLINE void along_rows(Pixels from, Pixels to, Filter filter, ptrdiff_t pairs) {
    const __m256i near = IN_BOTH_HALVES(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1);
    const __m256i far = IN_BOTH_HALVES(6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1);
    const __m256i close_up = IN_BOTH_HALVES(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1);
    for (ptrdiff_t x = 0; x < to.width; x += 4) {
        __m256i sums[4];
        for (int i = 0; i < 4; i++) {
            const uint8_t *at = from.data + 3 * filter.firsts[x + i];
            const int16_t *weights = filter.weights + 2 * pairs * (x + i);
            sums[i] = _mm256_set1_epi32(1 << (filter.shift - 1));
            for (ptrdiff_t pair = 0; pair < pairs; pair += 2, at += 12, weights += 4) {
                __m256i pixels = _mm256_inserti128_si256(_mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)at)),
                                                         _mm_loadu_si128((const __m128i *)(at + from.stride)), 1);
                sums[i] = weigh(sums[i], _mm256_shuffle_epi8(pixels, near), weights);
                if (pair + 1 < pairs)
                    sums[i] = weigh(sums[i], _mm256_shuffle_epi8(pixels, far), weights + 2);
            }
        }
        __m256i bytes = _mm256_shuffle_epi8(to_bytes(sums, filter.shift), close_up);
        _mm_storeu_si128((__m128i *)(to.data + 3 * x), _mm256_castsi256_si128(bytes));
        _mm_storeu_si128((__m128i *)(to.data + 3 * x + to.stride), _mm256_extracti128_si256(bytes, 1));
    }
}

/* One output row. */
AVX2 INLINE void along_columns(Pixels from, uint8_t *to, const int16_t *weights, int shift, ptrdiff_t pairs) {
    const __m256i zero = _mm256_setzero_si256(), half = _mm256_set1_epi32(1 << (shift - 1));
    for (ptrdiff_t x = 0, length = 3 * from.width; x < length; x += 32) {
        __m256i sums[4] = {half, half, half, half};
        for (ptrdiff_t tap = 0; tap < 2 * pairs; tap += 2) {
            __m256i upper = _mm256_loadu_si256((const __m256i *)(from.data + tap * from.stride + x));
            __m256i lower = _mm256_loadu_si256((const __m256i *)(from.data + (tap + 1) * from.stride + x));
            __m256i low = _mm256_unpacklo_epi8(upper, lower), high = _mm256_unpackhi_epi8(upper, lower);
            sums[0] = weigh(sums[0], _mm256_unpacklo_epi8(low, zero), weights + tap);
            sums[1] = weigh(sums[1], _mm256_unpackhi_epi8(low, zero), weights + tap);
            sums[2] = weigh(sums[2], _mm256_unpacklo_epi8(high, zero), weights + tap);
            sums[3] = weigh(sums[3], _mm256_unpackhi_epi8(high, zero), weights + tap);
        }
        __m256i bytes = to_bytes(sums, shift);
        if (x + 32 <= length) {
            _mm256_storeu_si256((__m256i *)(to + x), bytes);
        } else {
            uint8_t last[32];
            _mm256_storeu_si256((__m256i *)last, bytes);
            memcpy(to + x, last, length - x);
        }
    }
}

/* The usual numbers of pairs are made constants, so that their loops are unrolled. */
#define WITH_PAIRS(pairs, function, ...)                                                                               \
    (pairs == 2   ? function(__VA_ARGS__, 2)                                                                           \
     : pairs == 3 ? function(__VA_ARGS__, 3)                                                                           \
     : pairs == 4 ? function(__VA_ARGS__, 4)                                                                           \
                  : function(__VA_ARGS__, pairs))

AVX2 static bool apply(Pixels from, Pixels to, Filter across, Filter down) {
    /* Rows are read from a copy, so that no vector reads outside the caller's memory. What the padding holds, here
       and below the last row, has no weight. */
    Pixels two = {NULL, 2, from.width, 3 * from.width + 6 * across.pairs + SLACK};
    Pixels narrow = {NULL, from.height + 2 * down.pairs, to.width, (3 * to.width + SLACK + 31) / 32 * 32};
    uint8_t *scratch = malloc(two.height * two.stride + narrow.height * narrow.stride + 31);
    if (!scratch)
        return false;
    uint8_t *rows = scratch + (-(uintptr_t)scratch & 31);
    two.data = rows + narrow.height * narrow.stride;
    for (ptrdiff_t y = 0; y < from.height; y += 2) {
        for (ptrdiff_t i = 0; i < 2 && y + i < from.height; i++)
            memcpy(two.data + i * two.stride, from.data + (y + i) * from.stride, 3 * from.width);
        narrow.data = rows + y * narrow.stride;
        WITH_PAIRS(across.pairs, along_rows, two, narrow, across);
    }
    for (ptrdiff_t y = 0; y < to.height; y++) {
        const int16_t *weights = down.weights + 2 * down.pairs * y;
        narrow.data = rows + down.firsts[y] * narrow.stride;
        WITH_PAIRS(down.pairs, along_columns, narrow, to.data + y * to.stride, weights, down.shift);
    }
    free(scratch);
    return true;
}

AVX2 bool resize(Pixels from, Pixels to) {
    Filter across = {0}, down = {0};
    bool done = make_filter(&across, from.width, to.width) && make_filter(&down, from.height, to.height) &&
                apply(from, to, across, down);
    free(across.firsts), free(across.weights), free(down.firsts), free(down.weights);
    return done;
}

AVX2 void mirror(Pixels from, Pixels to) {
    const __m128i reverse = _mm_setr_epi8(13, 14, 15, 10, 11, 12, 7, 8, 9, 4, 5, 6, 1, 2, 3, 0);
    for (ptrdiff_t y = 0; y < to.height; y++) {
        const uint8_t *end = from.data + y * from.stride + 3 * to.width;
        uint8_t *out = to.data + y * to.stride;
        ptrdiff_t x = 0;
        for (; x + 16 <= 3 * to.width; x += 15) /* five pixels, and a byte that the next five overwrite */
            _mm_storeu_si128((__m128i *)(out + x),
                             _mm_shuffle_epi8(_mm_loadu_si128((const __m128i *)(end - x - 16)), reverse));
        for (; x < 3 * to.width; x += 3)
            memcpy(out + x, end - x - 3, 3);
    }
}
#endif
