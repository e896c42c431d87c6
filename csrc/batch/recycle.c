/* A NumPy allocator that keeps the memory of large arrays for the next array of the same size.
 *
 * malloc hands large blocks back to the system, so each copied batch of images would fault in fresh
 * pages, which costs several times as much as the copy. Arrays made here own their data as usual.
 * NumPy frees an array's data only after its last view, tensor or memoryview has gone, so memory
 * that anyone can still reach is never reused.
 *
 * All engines share the spare memory. The GIL guards it.
 */
#include "core.h"

#include "cache_line.h"

#include <sys/mman.h>
#include <unistd.h>

#define MOST_SPARES 64
/* Up to this size, memset is cheaper than asking the kernel which pages were touched. */
#define MEMSET_BYTES (128 << 10)
/* NumPy's own allocator asks for huge pages from this size on. */
#define HUGE_PAGE_BYTES (4 << 20)
/* A page that was touched once is checked at each reuse. So after this many, the zeros are mapped
 * afresh, and pages that are no longer in use cost nothing again. */
#define MOST_REUSES_OF_ZEROS 128

typedef struct {
    size_t nbytes;
    bool mapped; /* from mmap, and worth keeping; else from calloc */
    bool zeros;  /* asked for as zeros, so most of its pages may never have been touched */
    int reuses;
} Chunk;

/* A Chunk lies just before its data, which then begins on a cache line. */
#define HEADER_BYTES CACHE_LINE

static Chunk *spares[MOST_SPARES]; /* the oldest first */
static int num_spares;
static size_t spare_bytes, allowed_bytes;
static PyObject *handler;

static void *data_of(Chunk *chunk) {
    return (char *)chunk + HEADER_BYTES;
}

static Chunk *chunk_of(void *data) {
    return (Chunk *)((char *)data - HEADER_BYTES);
}

/* Its data is all zeros. */
static Chunk *new_chunk(size_t nbytes, bool zeros) {
    const size_t total = HEADER_BYTES + nbytes;
    Chunk *chunk = MAP_FAILED;
    if (nbytes >= RECYCLED_BYTES)
        chunk = mmap(NULL, total, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    const bool mapped = chunk != MAP_FAILED;
    if (!mapped && !(chunk = calloc(1, total))) return NULL;
#ifdef __linux__
    if (mapped && nbytes >= HUGE_PAGE_BYTES)
        madvise(chunk, total, zeros ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
#endif
    *chunk = (Chunk){.nbytes = nbytes, .mapped = mapped, .zeros = zeros};
    return chunk;
}

static void free_chunk(Chunk *chunk) {
    if (chunk->mapped) {
        munmap(chunk, HEADER_BYTES + chunk->nbytes);
    } else {
        free(chunk);
    }
}

static Chunk *take_spare(int index) {
    Chunk *chunk = spares[index];
    num_spares--;
    memmove(&spares[index], &spares[index + 1], (num_spares - index) * sizeof *spares);
    spare_bytes -= chunk->nbytes;
    return chunk;
}

#ifdef __linux__
/* Zero some whole pages, without faulting in those that nobody has touched. */
static void zero_pages(char *start, size_t count, size_t page_bytes) {
    unsigned char resident[1024];
    for (size_t some; count; start += some * page_bytes, count -= some) {
        some = Py_MIN(count, sizeof resident);
        if (mincore(start, some * page_bytes, resident) < 0) memset(resident, 1, some);
        for (size_t first = 0, next; first < some; first = next) {
            char *page = start + first * page_bytes;
            next = first + 1;
            if (resident[first] & 1) {
                /* A page that was only read is the kernel's page of zeros: writing would fault. */
                const bool is_zero = !page[0] && !memcmp(page, page + 1, page_bytes - 1);
                if (!is_zero) memset(page, 0, page_bytes);
                continue;
            }
            while (next < some && !(resident[next] & 1)) next++;
            /* These are untouched or swapped out. Once discarded, both kinds read as zeros. */
            const size_t nbytes = (next - first) * page_bytes;
            if (madvise(page, nbytes, MADV_DONTNEED) < 0) memset(page, 0, nbytes);
        }
    }
}
#endif

/* The chunk's last owner may have written anywhere in it. */
static void zero_chunk(Chunk *chunk) {
#ifdef __linux__
    const size_t page_bytes = sysconf(_SC_PAGESIZE);
    if (chunk->nbytes > Py_MAX(MEMSET_BYTES, page_bytes)) {
        const size_t later_pages = (HEADER_BYTES + chunk->nbytes - 1) / page_bytes;
        memset(data_of(chunk), 0, page_bytes - HEADER_BYTES);
        zero_pages((char *)chunk + page_bytes, later_pages, page_bytes);
        chunk->reuses++;
        return;
    }
#endif
    memset(data_of(chunk), 0, chunk->nbytes);
}

static void *allocate(size_t nbytes, bool zeros) {
    /* The newest spare is the likeliest to be in the cache. */
    for (int index = num_spares - 1; index >= 0; index--) {
        if (spares[index]->nbytes == nbytes && spares[index]->zeros == zeros) {
            Chunk *chunk = take_spare(index);
            if (zeros) zero_chunk(chunk);
            return data_of(chunk);
        }
    }
    Chunk *chunk = new_chunk(nbytes, zeros);
    return chunk ? data_of(chunk) : NULL;
}

static void *recycling_malloc(void *Py_UNUSED(context), size_t nbytes) {
    return allocate(nbytes, false);
}

static void *recycling_calloc(void *Py_UNUSED(context), size_t count, size_t size) {
    return allocate(count * size, true); /* NumPy has checked the product */
}

static void recycling_free(void *Py_UNUSED(context), void *data, size_t Py_UNUSED(nbytes)) {
    if (!data) return;
    Chunk *chunk = chunk_of(data);
    if (!chunk->mapped || chunk->nbytes > allowed_bytes || chunk->reuses >= MOST_REUSES_OF_ZEROS) {
        free_chunk(chunk);
        return;
    }
    while (num_spares == MOST_SPARES || spare_bytes + chunk->nbytes > allowed_bytes)
        free_chunk(take_spare(0));
    spares[num_spares++] = chunk;
    spare_bytes += chunk->nbytes;
}

/* For ndarray.resize. */
static void *recycling_realloc(void *context, void *data, size_t nbytes) {
    void *moved = allocate(nbytes, false);
    if (moved && data) {
        memcpy(moved, data, Py_MIN(nbytes, chunk_of(data)->nbytes));
        recycling_free(context, data, 0);
    }
    return moved;
}

PyObject *begin_recycling(void) {
    static PyDataMem_Handler functions = {
        "vecenv_recycling",
        1,
        {NULL, recycling_malloc, recycling_calloc, recycling_realloc, recycling_free},
    };
    if (!handler && !(handler = PyCapsule_New(&functions, "mem_handler", NULL))) return NULL;
    return PyDataMem_SetHandler(handler);
}

PyObject *end_recycling(PyObject *previous, PyObject *result) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyObject *ours = PyDataMem_SetHandler(previous);
    if (type) PyErr_Restore(type, error, traceback);
    if (!ours) Py_CLEAR(result);
    Py_XDECREF(ours);
    Py_DECREF(previous);
    return result;
}

PyObject *call_recycling(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t nargs) {
    if (nargs < 1) return PyErr_Format(PyExc_TypeError, "expected a function to call");
    PyObject *previous = begin_recycling();
    if (!previous) return NULL;
    return end_recycling(previous, PyObject_Vectorcall(args[0], args + 1, nargs - 1, NULL));
}

PyObject *allow_spare_bytes(PyObject *Py_UNUSED(module), PyObject *change) {
    const Py_ssize_t nbytes = PyLong_AsSsize_t(change);
    if (nbytes == -1 && PyErr_Occurred()) return NULL;
    allowed_bytes += nbytes;
    while (nbytes < 0 && num_spares) free_chunk(take_spare(0));
    Py_RETURN_NONE;
}
