#include "huffman.h"

enum { DC_SYMBOLS = 12 };

/* Codes count upwards, from the shortest. False if they do not fit, or include the forbidden one of all ones. */
static bool assign_codes(Table *table) {
    memset(table->short_codes, 0, sizeof table->short_codes);
    uint32_t next = 0;
    for (int length = 1, place = 0; length <= 16; length++) {
        table->offsets[length] = place - (int)(next >> (16 - length));
        for (int i = 0; i < table->counts[length]; i++, place++) {
            uint32_t end = next + (1 << (16 - length));
            if (end >= 1 << 16)
                return false;
            if (length <= SHORT_CODE_BITS)
                for (uint32_t at = next >> (16 - SHORT_CODE_BITS); at < end >> (16 - SHORT_CODE_BITS); at++)
                    table->short_codes[at] = length << 8 | table->symbols[place];
            next = end;
        }
        table->limits[length] = next;
    }
    return true;
}

size_t read_table(Table *table, const uint8_t *data, size_t size) {
    if (size < 16)
        return 0;
    memcpy(table->counts + 1, data, 16);
    table->size = 0;
    for (int length = 1; length <= 16; length++)
        table->size += table->counts[length];
    if (table->size > 256 || size - 16 < (size_t)table->size)
        return 0;
    memcpy(table->symbols, data + 16, table->size);
    return assign_codes(table) ? 16 + table->size : 0;
}

bool complete_dc_table(Table *table) {
    if (table->size > 16)
        return false;
    for (int symbol = 0; symbol < DC_SYMBOLS; symbol++)
        if (!memchr(table->symbols, symbol, table->size))
            table->symbols[table->size++] = symbol, table->counts[16]++;
    return assign_codes(table);
}

uint32_t code_of(const Table *table, int symbol) {
    int place = (const uint8_t *)memchr(table->symbols, symbol, table->size) - table->symbols, length = 1;
    for (int passed = table->counts[1]; passed <= place; passed += table->counts[length])
        length++;
    return (uint32_t)(place - table->offsets[length]) << 8 | length;
}

/* A window's stride is its first symbol's, plus that of the narrower window which is left after the symbol. */
const uint16_t *build_strides(Strides strides, const Table *ac) {
    for (int width = 1; width <= WINDOW_BITS; width++) {
        uint16_t *out = strides + (1 << width), *end = out + (1 << width);
        const uint8_t *symbol = ac->symbols;
        for (int length = 1; length <= width; length++) {
            for (int i = 0; i < ac->counts[length]; i++, symbol++) {
                int span = 1 << (width - length), used = length + (*symbol & 15), left = width - used;
                unsigned coefficients = coefficients_of(*symbol);
                uint16_t first = coefficients << STRIDE_SHIFT | used;
                if (left <= 0 || coefficients > BLOCK_END) {
                    for (int at = 0; at < span; at++)
                        *out++ = first;
                    continue;
                }
                const uint16_t *rest = strides + (1 << left);
                for (int copy = 0; copy < span >> left; copy++, out += 1 << left)
                    for (int at = 0; at < 1 << left; at++)
                        out[at] = first + rest[at];
            }
        }
        while (out < end)
            *out++ = width == WINDOW_BITS ? NO_STRIDE : 0;
    }
    return strides + (1 << WINDOW_BITS);
}
