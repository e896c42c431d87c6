/* From a row's observation to the network's inputs: the twin of model/features.py. */
#include "collect.h"

#include <float.h>
#include <math.h>

static bool read_vector(const Reader *reader, const char *leaf, int64_t id, float *out,
                        double *values) {
    const Size size = reader->scales.size;
    convert_numbers(leaf, reader->type, (char *)values, NPY_DOUBLE, size);
    if (!all_below_limit(values, size)) return false;
    standardise(&reader->scales, values, out);
    if (id >= 0) add_to_sums(&reader->scales, values, reader->sums + id * sums_width(size));
    return true;
}

static bool read_ids(const Reader *reader, const Part *part, const char *leaf, char *out,
                     int64_t *values) {
    convert_numbers(leaf, reader->type, (char *)values, NPY_INT64, part->entries);
    bool known = true;
    for (Size k = 0; k < part->entries; k++) {
        const uint64_t id = (uint64_t)values[reader->sources[k]] - (uint64_t)reader->lows[k];
        known &= id < (uint64_t)reader->counts[k];
        if (part->item_bytes == 1) {
            ((uint8_t *)out)[k] = (uint8_t)id;
        } else {
            ((uint32_t *)out)[k] = (uint32_t)id;
        }
    }
    return known;
}

static bool all_finite(const float *values, Size count) {
    int finite = true;
    for (Size k = 0; k < count; k++) finite &= fabsf(values[k]) <= FLT_MAX;
    return finite;
}

/* ---- words, which are hashed by the CRC-32 of zlib ---- */

static uint32_t crc_of_byte[256];

static void fill_crc_table(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xedb88320u : 0);
        crc_of_byte[byte] = crc;
    }
}

static uint32_t with_byte(uint32_t crc, uint8_t byte) {
    return crc >> 8 ^ crc_of_byte[(crc ^ byte) & 0xff];
}

static bool is_space(uint8_t byte) {
    return byte == ' ' || (byte >= '\t' && byte <= '\r');
}

/* A comma begins a word, as if it followed a space. The last word takes all that is left. */
static void read_words(const Reader *reader, const Part *part, const uint8_t *text, int16_t *out) {
    Size end = reader->bytes, at = 0, words = 0;
    while (end && !text[end - 1]) end--;
    memset(out, 0, input_bytes(part));
    while (words < part->entries) {
        while (at < end && is_space(text[at])) at++;
        if (at == end) return;
        const bool is_last = words == part->entries - 1;
        uint32_t crc = with_byte(UINT32_MAX, text[at++]);
        for (; at < end && (is_last || !(is_space(text[at]) || text[at] == ',')); at++) {
            if (text[at] == ',') crc = with_byte(crc, ' ');
            crc = with_byte(crc, text[at]);
        }
        out[words++] = (int16_t)(1 + ~crc % (uint32_t)(part->table_rows - 1));
    }
}

/* ---- all the leaves ---- */

void prepare_readers(const Collector *c) {
    static pthread_once_t crc_table_once = PTHREAD_ONCE_INIT;
    pthread_once(&crc_table_once, fill_crc_table);
    for (Reader *reader = c->readers; reader < c->readers + c->num_leaves; reader++) {
        if (reader->kind != READ_VECTOR) continue;
        find_scales(&reader->scales, reader->moments, reader->constant_below);
    }
}

bool read_observation(const Collector *c, const char *obs, bool live, int64_t id, const Turn *turn,
                      Size at, void *numbers) {
    for (Size k = 0; k < c->num_leaves; k++) {
        const Part *part = &c->net->parts[k];
        const Reader *reader = &c->readers[k];
        const char *leaf = obs + reader->offset;
        char *out = turn->inputs[k] + at * input_bytes(part);
        switch (reader->kind) {
        case READ_VECTOR:
            if (!read_vector(reader, leaf, live ? id : -1, (float *)out, numbers)) return false;
            break;
        case READ_IDS:
            if (!live) {
                memset(out, 0, input_bytes(part));
            } else if (!read_ids(reader, part, leaf, out, numbers)) {
                return false;
            }
            break;
        case READ_FLOATS:
            memcpy(out, leaf, input_bytes(part));
            if (!all_finite((const float *)out, part->entries)) return false;
            break;
        case READ_BYTES: memcpy(out, leaf, input_bytes(part)); break;
        case READ_WORDS: read_words(reader, part, (const uint8_t *)leaf, (int16_t *)out);
        }
    }
    return true;
}
