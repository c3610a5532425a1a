/* The parts of cutting a JPEG. A unit is what the standard calls an MCU: a few blocks of each colour component. */

#pragma once

#include "huffman.h"

enum { MAX_COMPONENTS = 3, MAX_UNIT_BLOCKS = 10, MAX_TABLES = 4, END_MARKER = 0xD9 };

/* What a JPEG's markers say about how its scan is coded. */
typedef struct {
    int height, width, unit_height, unit_width; /* in pixels */
    size_t rows, columns, intervals;            /* how many units, and how many restart intervals */
    int restart_interval;                       /* in units; 0 for none */
    bool tiled;                                 /* whether every unit has an interval of its own, as in a pack */
    int blocks;                                 /* in a unit */
    struct {
        int component, dc, ac;
    } block[MAX_UNIT_BLOCKS];
    Table dc[MAX_TABLES], ac[MAX_TABLES];
    size_t scan_offset;
    size_t header_size, size_offset; /* of the new header; where its height and width go */
} Layout;

typedef struct {
    size_t top, left, bottom, right;
} Units;

/* The new header is at most this much longer than the old. */
enum { HEADER_GROWTH = MAX_TABLES * 64 };

/* Fill in a zeroed layout, and write the header for a cut: without metadata, and with complete DC tables. */
bool read_layout(Layout *layout, const uint8_t *data, size_t size, uint8_t *header);

/* Write a scan of the wanted units, and the end marker. Returns where they end, or NULL if the data is damaged. */
uint8_t *splice_units(const Layout *layout, const uint8_t *scan, const uint8_t *end, Units wanted, uint8_t *to);

static inline int marker_after(size_t interval, size_t intervals) {
    return interval + 1 < intervals ? 0xD0 + interval % 8 : END_MARKER;
}
