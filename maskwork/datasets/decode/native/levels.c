/* From deep samples in any number of bands to the model's levels: scaled, clipped and resized in one pass. */

#include "kernels.h"

#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { LANES = 8 }; /* every scratch row has so many floats after it, which vectors may run into */

/* The weights along one axis. Every output has `taps` of them, all for inputs that exist. */
typedef struct {
    ptrdiff_t *firsts, taps;
    float *weights;
} Taps;

static bool make_taps(Taps *filter, ptrdiff_t inputs, ptrdiff_t outputs) {
    double scale = (double)inputs / outputs, stretch = scale > 1 ? scale : 1;
    ptrdiff_t wanted = inputs == outputs ? 1 : (ptrdiff_t)ceil(4 * stretch);
    ptrdiff_t taps = filter->taps = wanted < inputs ? wanted : inputs;
    filter->firsts = calloc(outputs, sizeof *filter->firsts);
    filter->weights = calloc(outputs * taps, sizeof *filter->weights);
    for (ptrdiff_t i = 0; filter->firsts && filter->weights && i < outputs; i++) {
        double centre = scale * (i + 0.5) - 0.5, total = 0;
        ptrdiff_t first = inputs == outputs ? i : (ptrdiff_t)floor(centre - 2 * stretch) + 1;
        first = filter->firsts[i] = first < 0 ? 0 : first > inputs - taps ? inputs - taps : first;
        float *row = filter->weights + i * taps;
        for (ptrdiff_t j = 0; j < taps; j++)
            total += row[j] = cubic_weight((first + j - centre) / stretch);
        for (ptrdiff_t j = 0; j < taps; j++)
            row[j] /= total;
    }
    return filter->firsts && filter->weights;
}

/* NaN, and what is so large that it stands for no data, become 0. */
F16C static void scale_row(const Samples *from, ptrdiff_t y, const float *low, const float *gain, float *restrict to) {
    const char *row = from->data + y * from->stride;
    for (ptrdiff_t i = 0; i < from->width * from->bands; i++) {
        float value;
        uint16_t whole;
        if (from->is_float)
            memcpy(&value, row + i * sizeof value, sizeof value);
        else
            memcpy(&whole, row + i * sizeof whole, sizeof whole), value = whole;
        to[i] = value;
    }
    for (ptrdiff_t i = 0; i < from->width * from->bands; i += LANES) {
        __m256 value = _mm256_loadu_ps(to + i), exists = _mm256_cmp_ps(value, _mm256_set1_ps(1e30f), _CMP_LE_OQ);
        __m256 level = _mm256_mul_ps(_mm256_sub_ps(value, _mm256_loadu_ps(low + i)), _mm256_loadu_ps(gain + i));
        level = _mm256_min_ps(_mm256_max_ps(level, _mm256_setzero_ps()), _mm256_set1_ps(255));
        _mm256_storeu_ps(to + i, _mm256_and_ps(level, exists));
    }
}

/* A weighted sum of vectors that lie `step` floats apart. */
F16C INLINE __m256 weigh(const float *values, ptrdiff_t step, const float *weights, ptrdiff_t taps) {
    __m256 sum = _mm256_setzero_ps();
    for (ptrdiff_t j = 0; j < taps; j++)
        sum = _mm256_fmadd_ps(_mm256_loadu_ps(values + j * step), _mm256_set1_ps(weights[j]), sum);
    return sum;
}

F16C bool levels(Samples from, const float *lows, const float *gains, uint16_t *to, ptrdiff_t height, ptrdiff_t width) {
    ptrdiff_t bands = from.bands, length = from.width * bands, pitch = length + LANES;
    Taps down = {0}, across = {0};
    bool done = make_taps(&down, from.height, height) && make_taps(&across, from.width, width);
    /* Each scaled row is kept twice in a ring, so that any run of them lies in order. */
    float *low = done ? calloc((3 + 2 * down.taps) * pitch, sizeof *low) : NULL;
    uint16_t *halves = malloc((width * bands + LANES) * sizeof *halves);
    if ((done = low && halves)) {
        float *gain = low + pitch, *mixed = gain + pitch, *ring = mixed + pitch;
        for (ptrdiff_t i = 0; i < length; i++)
            low[i] = lows[i % bands], gain[i] = gains[i % bands];
        for (ptrdiff_t y = 0, next = 0; y < height; y++) {
            for (; next < down.firsts[y] + down.taps; next++) {
                float *row = ring + next % down.taps * pitch;
                scale_row(&from, next, low, gain, row);
                memcpy(row + down.taps * pitch, row, length * sizeof *row);
            }
            const float *rows = ring + down.firsts[y] % down.taps * pitch;
            for (ptrdiff_t i = 0; i < length; i += LANES)
                _mm256_storeu_ps(mixed + i, weigh(rows + i, pitch, down.weights + y * down.taps, down.taps));
            for (ptrdiff_t x = 0; x < width; x++)
                for (ptrdiff_t band = 0; band < bands; band += LANES) { /* the next pixel overwrites the surplus */
                    const float *first = mixed + across.firsts[x] * bands + band;
                    __m256 level = weigh(first, bands, across.weights + x * across.taps, across.taps);
                    level = _mm256_min_ps(_mm256_max_ps(level, _mm256_setzero_ps()), _mm256_set1_ps(255));
                    _mm_storeu_si128((__m128i *)(halves + x * bands + band), _mm256_cvtps_ph(level, 0));
                }
            memcpy(to + y * width * bands, halves, width * bands * sizeof *halves);
        }
    }
    free(low), free(halves), free(down.firsts), free(down.weights), free(across.firsts), free(across.weights);
    return done;
}
#endif
