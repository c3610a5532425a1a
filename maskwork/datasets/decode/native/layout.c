/* Reading a JPEG's header, and writing the cut's. */

#include "cut.h"

enum {
    BASELINE = 0xC0,
    EXTENDED = 0xC1,
    HUFFMAN = 0xC4,
    SCAN = 0xDA,
    QUANTISATION = 0xDB,
    RESTARTS = 0xDD,
    JFIF = 0xE0, /* this and ADOBE decide the colour space */
    ADOBE = 0xEE,
    COMMENT = 0xFE,
};

typedef struct {
    const uint8_t *data;
    size_t size;
} Segment;

static int two_bytes(const uint8_t *at) { return at[0] << 8 | at[1]; }

static bool read_tables(Layout *layout, Segment segment) {
    for (size_t at = 0, used; at < segment.size; at += 1 + used) {
        int is_ac = segment.data[at] >> 4, number = segment.data[at] & 15;
        if (is_ac > 1 || number >= MAX_TABLES)
            return false;
        used = read_table((is_ac ? layout->ac : layout->dc) + number, segment.data + at + 1, segment.size - at - 1);
        if (!used)
            return false;
    }
    return true;
}

static bool read_units(Layout *layout, Segment frame, Segment scan) {
    size_t components = frame.size >= 6 ? frame.data[5] : 0;
    if (!components || components > MAX_COMPONENTS || frame.size != 6 + 3 * components || frame.data[0] != 8 ||
        scan.size != 4 + 2 * components || scan.data[0] != components)
        return false;
    layout->height = two_bytes(frame.data + 1), layout->width = two_bytes(frame.data + 3);
    for (size_t c = 0; c < components; c++) {
        int sampling = components > 1 ? frame.data[7 + 3 * c] : 0x11, across = sampling >> 4, down = sampling & 15;
        int dc = scan.data[2 + 2 * c] >> 4, ac = scan.data[2 + 2 * c] & 15;
        if (frame.data[6 + 3 * c] != scan.data[1 + 2 * c] || !across || !down ||
            layout->blocks + across * down > MAX_UNIT_BLOCKS || dc >= MAX_TABLES || ac >= MAX_TABLES ||
            !layout->dc[dc].size || !layout->ac[ac].size)
            return false;
        if (layout->unit_width < 8 * across)
            layout->unit_width = 8 * across;
        if (layout->unit_height < 8 * down)
            layout->unit_height = 8 * down;
        for (int end = layout->blocks + across * down; layout->blocks < end; layout->blocks++) {
            layout->block[layout->blocks].component = c;
            layout->block[layout->blocks].dc = dc;
            layout->block[layout->blocks].ac = ac;
        }
    }
    layout->rows = (layout->height + layout->unit_height - 1) / layout->unit_height;
    layout->columns = (layout->width + layout->unit_width - 1) / layout->unit_width;
    size_t interval = layout->restart_interval;
    layout->intervals = interval ? (layout->rows * layout->columns + interval - 1) / interval : 1;
    layout->tiled = interval == 1;
    return true;
}

static void append(Layout *layout, uint8_t *header, const uint8_t *data, size_t size) {
    memcpy(header + layout->header_size, data, size);
    layout->header_size += size;
}

/* A table's later definition replaces the earlier one. */
static bool append_dc_tables(Layout *layout, uint8_t *header) {
    for (int number = 0; number < MAX_TABLES; number++) {
        Table *table = layout->dc + number;
        if (!table->size)
            continue;
        if (!complete_dc_table(table))
            return false;
        append(layout, header, (uint8_t[]){0xFF, HUFFMAN, 0, 19 + table->size, number}, 5);
        append(layout, header, table->counts + 1, 16);
        append(layout, header, table->symbols, table->size);
    }
    return true;
}

bool read_layout(Layout *layout, const uint8_t *data, size_t size, uint8_t *header) {
    Segment frame = {NULL, 0};
    append(layout, header, (uint8_t[]){0xFF, 0xD8}, 2);
    for (size_t at = 2, length; at + 4 <= size; at += 2 + length) {
        int marker = data[at + 1];
        length = two_bytes(data + at + 2);
        if (data[at] != 0xFF || length < 2 || at + 2 + length > size)
            return false;
        Segment segment = {data + at + 4, length - 2};
        switch (marker) {
        case BASELINE:
        case EXTENDED:
            frame = segment, layout->size_offset = layout->header_size + 5;
            break;
        case HUFFMAN:
            if (!read_tables(layout, segment))
                return false;
            break;
        case SCAN:
            if (!read_units(layout, frame, segment) || !append_dc_tables(layout, header))
                return false;
            if (layout->tiled)
                append(layout, header, (uint8_t[]){0xFF, RESTARTS, 0, 4, 0, 1}, 6);
            /* Some cameras write zeros for the range of coefficients, which is always the whole block here. */
            append(layout, header, data + at, 2 + length - 3);
            append(layout, header, (uint8_t[]){0, 63, 0}, 3);
            layout->scan_offset = at + 2 + length;
            return true;
        case RESTARTS:
            if (segment.size != 2)
                return false;
            layout->restart_interval = two_bytes(segment.data);
            continue;
        case QUANTISATION:
        case JFIF:
        case ADOBE:
            break;
        default:
            if (marker >> 4 == 0xE || marker == COMMENT)
                continue;
            return false;
        }
        append(layout, header, data + at, 2 + length);
    }
    return false;
}
