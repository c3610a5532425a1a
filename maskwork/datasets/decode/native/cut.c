/* Cut a JPEG down to a box without decoding it. The result decodes to the same pixels as that part of the original. */

#include "cut.h"

#include <stdlib.h>

#include "kernels.h"

/* libjpeg-turbo takes its slow path unless this many bytes lie ahead for each block of a unit. */
enum { DECODER_LOOKAHEAD = 512 };

/* What `splice_units` does, for a scan whose units begin afresh after a marker, and so need no walk. */
static uint8_t *copy_tiles(const Layout *layout, const uint8_t *from, const uint8_t *end, Units wanted, uint8_t *to) {
    size_t found = 0, kept = 0, to_keep = (wanted.bottom - wanted.top) * (wanted.right - wanted.left);
    for (size_t row = 0; row < layout->rows; row++) {
        for (size_t column = 0; column < layout->columns; column++) {
            const uint8_t *tile = from;
            do {
                if (!(from = memchr(from, 0xFF, end - from)) || from + 1 == end)
                    return NULL;
                from += 2;
            } while (!from[-1]);
            if (from[-1] != marker_after(found++, layout->intervals))
                return NULL;
            if (wanted.top <= row && row < wanted.bottom && wanted.left <= column && column < wanted.right) {
                memcpy(to, tile, from - tile);
                to += from - tile;
                to[-1] = marker_after(kept++, to_keep);
            }
        }
    }
    return to;
}

static int least(int a, int b) { return a < b ? a : b; }

/* Widen the box to whole units. */
static Units cover(const Layout *layout, Box *box) {
    int down = layout->unit_height, across = layout->unit_width;
    Units units = {box->top / down, box->left / across, (box->top + box->height + down - 1) / down,
                   (box->left + box->width + across - 1) / across};
    box->top = units.top * down, box->height = least(units.bottom * down, layout->height) - box->top;
    box->left = units.left * across, box->width = least(units.right * across, layout->width) - box->left;
    return units;
}

/* `*cut` has room for the header, and grows. Returns its length, or 0. */
static size_t write_cut(const uint8_t *data, size_t size, Box *box, uint8_t **cut) {
    Layout layout = {0};
    if (!read_layout(&layout, data, size, *cut) || layout.intervals > size || box->top < 0 || box->left < 0 ||
        box->height <= 0 || box->width <= 0 || box->height > layout.height - box->top ||
        box->width > layout.width - box->left)
        return 0;
    Units wanted = cover(&layout, box);
    memcpy(*cut + layout.size_offset, (uint8_t[]){box->height >> 8, box->height, box->width >> 8, box->width}, 4);

    /* Each run of units may get new DC codes of 27 bits, and any byte may come to need a stuffed zero. */
    size_t runs = layout.intervals + layout.rows, padding = DECODER_LOOKAHEAD * layout.blocks;
    uint8_t *grown = realloc(*cut, layout.header_size + 2 * (size + 4 * MAX_COMPONENTS * runs) + padding);
    if (!grown)
        return 0;
    *cut = grown;
    uint8_t *end = (layout.tiled ? copy_tiles : splice_units)(&layout, data + layout.scan_offset, data + size, wanted,
                                                              grown + layout.header_size);
    if (!end)
        return 0;
    memset(end, 0, padding);
    return end + padding - grown;
}

uint8_t *cut_jpeg(const uint8_t *data, size_t size, Box *box, size_t *cut_size) {
    uint8_t *cut = malloc(size + HEADER_GROWTH);
    if (cut && (*cut_size = write_cut(data, size, box, &cut)))
        return cut;
    free(cut);
    return NULL;
}
