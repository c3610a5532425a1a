/* Copy some of a scan's units into a new scan, without decoding them.

   Finding where a block ends is several times quicker than decoding the block. So this walks the scan down to the last
   wanted row, and copies the wanted bits. A block's DC value is coded as the difference from the block before, so that
   one number is coded again wherever a block gets a new predecessor. Restart markers are used to jump ahead, and are
   then dropped. */

#include <stdlib.h>

#include "cut.h"

enum { PADDING = MAX_UNIT_BLOCKS * BLOCK_BYTES + sizeof(uint64_t) }; /* the position is checked only after each unit */

/* Bits on their way out, with the zero that must follow every 0xFF. */
typedef struct {
    uint8_t *at;
    uint64_t pending;
    int count;
    int64_t dc[MAX_COMPONENTS];
} Writer;

typedef struct {
    const Layout *layout;
    Strides room[MAX_TABLES];
    const uint16_t *strides[MAX_TABLES];
    uint8_t *data;  /* the scan without stuffed zeros and markers */
    size_t *starts; /* in bits, of each restart interval, and then the end of the last */
    size_t per_interval;
    size_t unit, position, limit, limit_unit; /* the next unit and its first bit; where its interval ends */
    int64_t dc[MAX_COMPONENTS];
} Reader;

static inline void put_byte(Writer *out, uint8_t byte) {
    out->at[0] = byte, out->at[1] = 0;
    out->at += 1 + (byte == 0xFF);
}

/* Up to 32 bits. */
static inline void put(Writer *out, uint32_t bits, int count) {
    out->pending = out->pending << count | bits, out->count += count;
    if (out->count < 32)
        return;
    uint32_t word = out->pending >> (out->count -= 32);
    if ((~word - 0x01010101) & word & 0x80808080) { /* it has a 0xFF */
        for (int shift = 24; shift >= 0; shift -= 8)
            put_byte(out, word >> shift);
    } else {
        memcpy(out->at, (uint8_t[]){word >> 24, word >> 16, word >> 8, word}, 4);
        out->at += 4;
    }
}

static void put_range(Writer *writer, const uint8_t *data, size_t from, size_t to) {
    Writer out = *writer; /* a copy can stay in registers */
    for (; from + 32 <= to; from += 32)
        put(&out, bits_at(data, from) >> 32, 32);
    put(&out, bits_at(data, from) >> 1 >> (63 - (to - from)), to - from);
    *writer = out;
}

static bool put_dc(Writer *out, const Table *table, int64_t difference) {
    if (llabs(difference) >= 2048)
        return false;
    int size = 31 - __builtin_clz(2 * llabs(difference) + 1);
    uint32_t code = code_of(table, size), value = difference < 0 ? difference + (1 << size) - 1 : difference;
    put(out, code >> 8 << size | value, (code & 255) + size);
    return true;
}

static void finish(Writer *out) {
    int padding = -out->count & 7;
    put(out, (1 << padding) - 1, padding);
    while (out->count)
        put_byte(out, out->pending >> (out->count -= 8));
}

/* Fill in `data` and `starts`. False unless exactly these intervals are there, in order, and then the end marker. */
static bool unstuff(Reader *in, const uint8_t *from, const uint8_t *end, size_t intervals) {
    uint8_t *to = in->data;
    in->starts[0] = 0;
    for (size_t found = 0; found < intervals;) {
        const uint8_t *lead = memchr(from, 0xFF, end - from);
        if (!lead || lead + 1 == end)
            return false;
        memcpy(to, from, lead + 1 - from);
        to += lead - from + !lead[1], from = lead + 2;
        if (lead[1]) {
            if (lead[1] != marker_after(found, intervals))
                return false;
            in->starts[++found] = 8 * (to - in->data);
        }
    }
    memset(to, 0, PADDING);
    return true;
}

/* Move on to `end`, which is within the interval. */
static bool pass_units(Reader *in, size_t end) {
    const Layout *layout = in->layout;
    Cursor at = cursor_at(in->data, in->position);
    for (; in->unit < end; in->unit++) {
        for (int b = 0; b < layout->blocks; b++) {
            int ac = layout->block[b].ac;
            if (!pass_dc(&at, layout->dc + layout->block[b].dc, in->dc + layout->block[b].component) ||
                !pass_ac(&at, layout->ac + ac, in->strides[ac]))
                return false;
        }
        if (at.position > in->limit)
            return false;
    }
    in->position = at.position;
    return true;
}

static bool seek(Reader *in, size_t unit) {
    if (unit >= in->limit_unit) {
        size_t interval = unit / in->per_interval;
        in->unit = interval * in->per_interval, in->limit_unit = in->unit + in->per_interval;
        in->position = in->starts[interval], in->limit = in->starts[interval + 1];
        memset(in->dc, 0, sizeof in->dc);
    }
    return pass_units(in, unit);
}

/* Copy from here up to `end`, which is within the interval. */
static bool copy_units(Reader *in, size_t end, Writer *out) {
    const Layout *layout = in->layout;
    Cursor at = cursor_at(in->data, in->position);
    size_t copied = at.position;
    for (int b = 0; b < layout->blocks; b++) {
        int c = layout->block[b].component, ac = layout->block[b].ac;
        const Table *table = layout->dc + layout->block[b].dc;
        size_t start = at.position;
        if (!pass_dc(&at, table, in->dc + c) || at.position > in->limit)
            return false;
        if (!b || c != layout->block[b - 1].component) {
            put_range(out, in->data, copied, start);
            if (!put_dc(out, table, in->dc[c] - out->dc[c]))
                return false;
            copied = at.position;
        }
        if (!pass_ac(&at, layout->ac + ac, in->strides[ac]) || at.position > in->limit)
            return false;
    }
    in->position = at.position, in->unit++;
    if (!pass_units(in, end) || (end == in->limit_unit && in->limit - in->position >= 8))
        return false;
    put_range(out, in->data, copied, in->position);
    memcpy(out->dc, in->dc, sizeof out->dc);
    return true;
}

static uint8_t *copy_rows(Reader *in, Units wanted, uint8_t *to) {
    const Layout *layout = in->layout;
    for (int number = 0; number < MAX_TABLES; number++)
        if (layout->ac[number].size)
            in->strides[number] = build_strides(in->room[number], layout->ac + number);
    Writer out = {.at = to};
    for (size_t row = wanted.top; row < wanted.bottom; row++) {
        size_t end = row * layout->columns + wanted.right;
        for (size_t unit = row * layout->columns + wanted.left; unit < end; unit = in->unit)
            if (!seek(in, unit) || !copy_units(in, end < in->limit_unit ? end : in->limit_unit, &out))
                return NULL;
    }
    finish(&out);
    *out.at++ = 0xFF, *out.at++ = END_MARKER;
    return out.at;
}

uint8_t *splice_units(const Layout *layout, const uint8_t *scan, const uint8_t *end, Units wanted, uint8_t *to) {
    Reader *in = malloc(sizeof *in);
    if (!in)
        return NULL;
    in->layout = layout, in->limit_unit = 0;
    in->per_interval = layout->restart_interval ? (size_t)layout->restart_interval : layout->rows * layout->columns;
    in->data = malloc(end - scan + PADDING);
    in->starts = malloc((layout->intervals + 1) * sizeof *in->starts);
    to = in->data && in->starts && unstuff(in, scan, end, layout->intervals) ? copy_rows(in, wanted, to) : NULL;
    free(in->data), free(in->starts), free(in);
    return to;
}
