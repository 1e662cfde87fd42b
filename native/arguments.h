/* Takes arrays from Python, and checks their types and sizes. */
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

enum { MAX_ARRAYS = 16, READ = 0, WRITE = PyBUF_WRITABLE };
#define ANY_SIZE ((size_t)-1)

/* The arrays of one call. After the first fault, which sets the exception, the functions on them do nothing. */
typedef struct {
    Py_buffer views[MAX_ARRAYS];
    int count, failed;
    size_t last_size;
} Arrays;

static void require(Arrays *arrays, int condition, const char *name, const char *problem) {
    if (condition || arrays->failed) return;
    arrays->failed = 1;
    PyErr_Format(PyExc_ValueError, "`%s` %s", name, problem);
}

static Py_buffer *take_view(Arrays *arrays, PyObject *object, int access) {
    Py_buffer *view = &arrays->views[arrays->count];
    arrays->last_size = 0;
    if (arrays->failed || PyObject_GetBuffer(object, view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | access)) {
        arrays->failed = 1;
        return NULL;
    }
    arrays->count++;
    return view;
}

/* An array of numbers of any type and shape, with so many rows. */
static const Py_buffer *take_column(Arrays *arrays, PyObject *object, const char *name, size_t rows, int access) {
    const Py_buffer *view = take_view(arrays, object, access);
    require(arrays, view && view->ndim > 0 && (size_t)view->shape[0] == rows, name, "has the wrong size");
    require(arrays, view && !strchr(view->format, 'O'), name, "has the wrong dtype");
    return view;
}

/* `formats` are the buffer protocol's letters for the wanted type. */
static void *take(Arrays *arrays, PyObject *object, const char *name, const char *formats, size_t item_size,
                  size_t size, int access) {
    const Py_buffer *view = take_view(arrays, object, access);
    if (!view) return NULL;
    int typed = strlen(view->format) == 1 && strchr(formats, view->format[0]) && (size_t)view->itemsize == item_size;
    require(arrays, typed && (uintptr_t)view->buf % item_size == 0, name, "has the wrong dtype, or is not aligned");
    require(arrays, size == ANY_SIZE || (size_t)view->len / item_size == size, name, "has the wrong size");
    if (!arrays->failed) arrays->last_size = (size_t)view->len / item_size;
    return view->buf;
}

static float *floats(Arrays *arrays, PyObject *object, const char *name, size_t size, int access) {
    return take(arrays, object, name, "f", sizeof(float), size, access);
}

static float *padded_floats(Arrays *arrays, PyObject *object, const char *name, int access) {
    float *values = floats(arrays, object, name, ANY_SIZE, access);
    require(arrays, arrays->last_size % PAD == 0, name, "is not padded");
    return values;
}

static double *doubles(Arrays *arrays, PyObject *object, const char *name, size_t size, int access) {
    return take(arrays, object, name, "d", sizeof(double), size, access);
}

static int64_t *integers(Arrays *arrays, PyObject *object, const char *name, size_t size, int access) {
    return take(arrays, object, name, "lq", sizeof(int64_t), size, access);
}

static const uint8_t *flags(Arrays *arrays, PyObject *object, const char *name, size_t size) {
    return take(arrays, object, name, "?", 1, size, READ);
}

/* How many rows of this width the last array has. */
static size_t count_rows(Arrays *arrays, const char *name, size_t width) {
    require(arrays, width > 0 && arrays->last_size % width == 0, name, "has the wrong size");
    return arrays->failed ? 0 : arrays->last_size / width;
}

/* Returns whether the call has succeeded. */
static int release(Arrays *arrays, int enough_memory) {
    while (arrays->count) PyBuffer_Release(&arrays->views[--arrays->count]);
    if (!arrays->failed && !enough_memory) PyErr_NoMemory();
    return !arrays->failed && enough_memory;
}

#define WITHOUT_GIL(arrays, statement)    \
    if (!(arrays).failed) {               \
        Py_BEGIN_ALLOW_THREADS statement; \
        Py_END_ALLOW_THREADS              \
    }

static PyObject *finish(Arrays *arrays, int enough_memory) {
    return release(arrays, enough_memory) ? Py_NewRef(Py_None) : NULL;
}
