/* Reads and checks Python's description of each leaf's encoder. _C.pyi has its form. */
#include "object.h"

#define MAX_KERNEL 16 /* a bound on a kernel's side, a stride and a border */

int32_t *read_counts(PyObject *counts, Size *total) {
    int32_t *values = calloc(PyTuple_GET_SIZE(counts) + 1, sizeof(int32_t));
    if (!values) PyErr_NoMemory();
    *total = 0;
    for (Size k = 0; !PyErr_Occurred() && k < PyTuple_GET_SIZE(counts); k++) {
        Size count = PyLong_AsSsize_t(PyTuple_GET_ITEM(counts, k));
        if (require(is_size(count, 1) && is_size(*total += count, 1), "count")) values[k] = count;
    }
    return values;
}

static void read_table(const Network *net, PyObject *counts, Part *part) {
    const Size channels = part->channels, bytes = part->item_bytes;
    part->table_width = part->kind == INPUT_CONDITIONED ? FILTER_INPUTS : CELL_WIDTH;
    if (part->kind == INPUT_CATEGORY) part->table_width = net->width;
    bool fits = (bytes == 1 || bytes == 2 || bytes == 4) && channels && part->entries &&
                part->entries % channels == 0 &&
                (part->kind != INPUT_CATEGORY || channels == part->entries) &&
                (part->kind != INPUT_TEXT || (channels == 1 && bytes == 2)) &&
                (part->kind != INPUT_CONDITIONED || !part->is_privileged);
    if (!require(fits, "table")) return;
    part->first_rows = read_counts(counts, &part->table_rows);
    /* Turn each channel's count of ids into the first of its rows. */
    int32_t next_row = 0;
    for (Size k = 0; !PyErr_Occurred() && k < channels; k++) {
        const int32_t count = part->first_rows[k];
        part->first_rows[k] = next_row;
        next_row += count;
    }
}

static bool is_volume(Volume v) {
    return v.planes > 0 && v.rows > 0 && v.columns > 0 && v.depth > 0 &&
           (double)v.planes * v.rows * v.columns * v.pixel <= MAX_SIZE;
}

static bool is_small(Size value, Size least) {
    return value >= least && value <= MAX_KERNEL;
}

static bool read_convolution(PyObject *given, Volume input, Convolution *layer) {
    Size filters, kernel, stride;
    if (!require(PyTuple_Check(given), "convolution") ||
        !PyArg_ParseTuple(given, "nnn", &filters, &kernel, &stride) ||
        !require(is_small(kernel, 1) && is_small(stride, 1) && kernel % stride == 0 &&
                     kernel <= min_size(input.rows, input.columns) && filters % LINE == 0,
                 "convolution")) {
        return false;
    }
    const Size rows = (input.rows - kernel) / stride + 1;
    const Size columns = (input.columns - kernel) / stride + 1;
    *layer = (Convolution){.input = input,
                           .output = {1, rows, columns, filters, filters},
                           .kernel = kernel,
                           .stride = stride,
                           .num_taps = input.planes * input.depth * kernel * kernel};
    return require(is_volume(layer->output), "convolution");
}

static void read_image(PyObject *details, Part *part) {
    Image *image = &part->image;
    Volume *given = &image->given;
    PyObject *mean, *layers;
    if (!PyArg_ParseTuple(details, "(nnnn)nfOO!", &given->planes, &given->rows, &given->columns,
                          &given->depth, &image->border, &image->scale, &mean, &PyTuple_Type,
                          &layers)) {
        return;
    }
    given->pixel = given->depth;
    const Size count = PyTuple_GET_SIZE(layers);
    const bool has_ids = part->channels > 0;
    bool fits = is_volume(*given) && floats_of(*given) == part->entries &&
                count <= MAX_CONVOLUTIONS && is_small(image->border, 0) &&
                (mean == Py_None || !image->border) &&
                (has_ids ? count && given->planes == 1 && given->depth == part->channels
                         : part->item_bytes == 1 || part->item_bytes == sizeof(float));
    if (!require(fits, "image")) return;
    image->mean = optional_data(mean, NPY_FLOAT, part->entries, 1, "mean image");

    Volume volume = *given;
    volume.rows += 2 * image->border;
    volume.columns += 2 * image->border;
    if (has_ids) {
        volume.depth = CELL_WIDTH;
        volume.pixel = LINE; /* a gradient needs whole lines */
    }
    if (!require(is_volume(volume), "image")) return;
    image->first = volume;
    for (Size k = 0; k < count; k++) {
        if (!read_convolution(PyTuple_GET_ITEM(layers, k), volume, &image->layers[k])) return;
        image->layers[k].passes_gradient = k > 0 || has_ids;
        volume = image->layers[k].output;
    }
    image->num_layers = count;
    image->last = volume;
}

static bool read_kind(const char *name, InputKind *kind) {
    static const char *const NAMES[] = {"vector", "category",    "grid",
                                        "text",   "conditioned", "image"};
    for (*kind = INPUT_VECTOR; *kind <= INPUT_IMAGE; ++*kind) {
        if (!strcmp(name, NAMES[*kind])) return true;
    }
    return false;
}

void read_part(const Network *net, PyObject *given, Part *part) {
    const char *kind;
    PyObject *counts, *image;
    int is_privileged;
    if (!require(PyTuple_Check(given), "part") ||
        !PyArg_ParseTuple(given, "snnO!O!p", &kind, &part->entries, &part->item_bytes,
                          &PyTuple_Type, &counts, &PyTuple_Type, &image, &is_privileged)) {
        return;
    }
    part->is_privileged = is_privileged;
    part->channels = PyTuple_GET_SIZE(counts);
    if (!require(read_kind(kind, &part->kind) && is_size(part->entries, 0), "part")) return;
    if (part->kind == INPUT_VECTOR) {
        require(reads_floats(part), "vector");
        return;
    }
    if (part->kind != INPUT_IMAGE || part->channels) read_table(net, counts, part);
    if (part->kind == INPUT_IMAGE && !PyErr_Occurred()) read_image(image, part);
}
