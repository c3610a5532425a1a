/* JPEG's Huffman codes, read only to find where each block of coefficients ends. */

#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum {
    SHORT_CODE_BITS = 9,
    WINDOW_BITS = 12,
    /* A stride passes every symbol whose code lies within a window of bits. Its low bits say how many bits that is,
       and the rest how many coefficients, plus BLOCK_END if the last symbol ends the block. */
    STRIDE_SHIFT = 6,
    BLOCK_END = 512,
    NO_STRIDE = 256 << STRIDE_SHIFT, /* the window's first code is longer than the window */
    BLOCK_BYTES = 256,               /* no block is longer, however damaged */
};

typedef struct {
    uint8_t counts[17]; /* codes of each length */
    uint8_t symbols[256];
    int size;
    uint32_t limits[17];                        /* as 16 bits, the first code that is longer than each length */
    int offsets[17];                            /* from a code of each length to its symbol's place */
    uint16_t short_codes[1 << SHORT_CODE_BITS]; /* length << 8 | symbol, or 0 */
} Table;

/* The strides for every width of window. Those for `width` begin at 1 << width. */
typedef uint16_t Strides[2 << WINDOW_BITS];

/* From the part of a DHT segment that starts at the counts. Returns the bytes read, or 0 if it is damaged. */
size_t read_table(Table *table, const uint8_t *data, size_t size);
/* Give a DC table a code for every difference, and change none that it has. False if there is no room. */
bool complete_dc_table(Table *table);
/* As code << 8 | length. The table must have the symbol. */
uint32_t code_of(const Table *table, int symbol);
/* Returns those for the widest window. */
const uint16_t *build_strides(Strides strides, const Table *ac);

/* At least 57 bits from a position, at the top of the word. */
static inline uint64_t bits_at(const uint8_t *data, size_t position) {
    uint64_t word;
    memcpy(&word, data + (position >> 3), sizeof word);
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    word = __builtin_bswap64(word);
#endif
    return word << (position & 7);
}

/* The code that `bits` begin with, as length << 8 | symbol, or 0 if there is none. */
static inline unsigned next_code(const Table *table, uint64_t bits) {
    unsigned found = table->short_codes[bits >> (64 - SHORT_CODE_BITS)];
    for (int length = SHORT_CODE_BITS + 1; !found && length <= 16; length++)
        if (bits >> 48 < table->limits[length])
            found = length << 8 | table->symbols[(int)(bits >> (64 - length)) + table->offsets[length]];
    return found;
}

/* How many coefficients an AC symbol stands for. */
static inline unsigned coefficients_of(unsigned symbol) {
    return symbol & 15 || symbol == 0xF0 ? (symbol >> 4) + 1 : BLOCK_END + 1;
}

/* A place in the data, with at least the next 26 bits at hand, so that no look-up waits for a load of the data. */
typedef struct {
    const uint8_t *data;
    size_t position;
    uint64_t bits;
} Cursor;

static inline Cursor cursor_at(const uint8_t *data, size_t position) {
    return (Cursor){data, position, bits_at(data, position)};
}

/* By up to 31 bits. */
static inline void advance(Cursor *at, unsigned count) {
    at->bits = bits_at(at->data, at->position) << count, at->position += count;
}

/* Move past a block's DC difference, and add it to `dc`. False if the data is damaged. */
static inline bool pass_dc(Cursor *at, const Table *table, int64_t *dc) {
    unsigned code = next_code(table, at->bits), length = code >> 8, size = code & 15;
    int value = (int)(bits_at(at->data, at->position) << length >> 1 >> (63 - size));
    *dc += value - (2 * value < 1 << size) * ((1 << size) - 1);
    advance(at, length + size);
    return code;
}

/* Move past a block's AC coefficients. False if the data is damaged. */
static inline bool pass_ac(Cursor *at, const Table *table, const uint16_t *strides) {
    for (unsigned done = 1;;) {
        unsigned stride = strides[at->bits >> (64 - WINDOW_BITS)], reached = done + (stride >> STRIDE_SHIFT);
        if (__builtin_expect(reached >= 64, 0)) {
            if (reached % BLOCK_END > 64) { /* a long code, or a full block, which has no symbol to end it */
                unsigned code = next_code(table, at->bits);
                stride = (code >> 8) + (code & 15), reached = done + coefficients_of(code & 255);
                if (!code || reached % BLOCK_END > 64)
                    return false;
            }
            if (reached >= 64)
                return advance(at, stride & 63), true;
        }
        advance(at, stride & 63), done = reached;
    }
}
