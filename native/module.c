/* The kernels as the Python module `_kernels`, which _kernels.pyi describes. Every size is checked here. */
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

static const Kernels *kernels;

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

/* `formats` are the buffer protocol's letters for the wanted type. */
static void *take(Arrays *arrays, PyObject *object, const char *name, const char *formats, size_t item_size,
                  size_t size, int access) {
    arrays->last_size = 0;
    Py_buffer *view = &arrays->views[arrays->count];
    if (arrays->failed || PyObject_GetBuffer(object, view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | access)) {
        arrays->failed = 1;
        return NULL;
    }
    arrays->count++;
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

static Mlp read_mlp(Arrays *arrays, PyObject *object, int relu) {
    const int32_t *widths = take(arrays, object, "widths", "il", sizeof(int32_t), ANY_SIZE, READ);
    require(arrays, arrays->last_size >= 2 && arrays->last_size <= MAX_LAYERS + 1, "widths", "is too short or long");
    Mlp mlp = {arrays->failed ? 1 : (int)arrays->last_size - 1, relu, {1, 1}};
    for (int layer = 0; layer <= mlp.layers && !arrays->failed; layer++) {
        require(arrays, widths[layer] > 0 && widths[layer] <= MAX_WIDTH, "widths", "has one that is out of range");
        if (!arrays->failed) mlp.widths[layer] = (size_t)widths[layer];
    }
    return mlp;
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

static PyObject *forward(PyObject *self, PyObject *arguments) {
    PyObject *widths, *weights, *inputs, *outputs;
    int relu, enough_memory = 0;
    if (!PyArg_ParseTuple(arguments, "OpOOO", &widths, &relu, &weights, &inputs, &outputs)) return NULL;
    Arrays arrays = {0};
    Mlp mlp = read_mlp(&arrays, widths, relu);
    const float *w = floats(&arrays, weights, "weights", mlp_size(&mlp), READ);
    const float *x = floats(&arrays, inputs, "inputs", ANY_SIZE, READ);
    size_t rows = arrays.last_size / mlp.widths[0];
    require(&arrays, arrays.last_size % mlp.widths[0] == 0, "inputs", "has the wrong size");
    float *y = floats(&arrays, outputs, "outputs", rows * mlp.widths[mlp.layers], WRITE);
    WITHOUT_GIL(arrays, enough_memory = kernels->forward(&mlp, w, x, rows, y))
    return release(&arrays, enough_memory) ? Py_NewRef(Py_None) : NULL;
}

static ActorCritic read_model(Arrays *arrays, PyObject *widths, int relu, PyObject *heads, PyObject *units) {
    ActorCritic model = {.actor = read_mlp(arrays, widths, relu)};
    size_t outputs = model.actor.widths[model.actor.layers], taken = 0;
    model.critic = model.actor;
    model.critic.widths[model.critic.layers] = 1;
    model.heads = take(arrays, heads, "heads", "il", sizeof(int32_t), ANY_SIZE, READ);
    model.entries = arrays->last_size;
    for (size_t entry = 0; entry < model.entries; entry++) {
        int32_t head = model.heads[entry];
        require(arrays, head > 0 || head == GAUSSIAN || head == BERNOULLI, "heads", "has one of no known kind");
        taken += head < 0 ? 1 : (size_t)head;
    }
    require(arrays, taken == outputs, "heads", "do not take exactly the actor's outputs");
    model.units = floats(arrays, units, "units", 4 * outputs, READ);
    return model;
}

static PyObject *gradient(PyObject *self, PyObject *arguments) {
    PyObject *widths, *heads, *units, *features, *actions, *mask, *logp, *advantage, *weight, *target;
    PyObject *weights, *rows, *out;
    int relu, enough_memory = 0;
    Loss loss;
    if (!PyArg_ParseTuple(arguments, "(OpOO)(OOOOOOO)(fffp)OOO", &widths, &relu, &heads, &units, &features, &actions,
                          &mask, &logp, &advantage, &weight, &target, &loss.clip, &loss.vf_coef, &loss.ent_coef,
                          &loss.standardise, &weights, &rows, &out))
        return NULL;
    Arrays arrays = {0};
    ActorCritic model = read_model(&arrays, widths, relu, heads, units);
    size_t outputs = model.actor.widths[model.actor.layers];
    size_t size = mlp_size(&model.actor) + mlp_size(&model.critic) + padded(outputs);

    Experience batch = {.logp = floats(&arrays, logp, "logp", ANY_SIZE, READ)};
    size_t length = arrays.last_size;
    batch.features = floats(&arrays, features, "features", length * model.actor.widths[0], READ);
    batch.actions = floats(&arrays, actions, "actions", length * model.entries, READ);
    batch.advantage = floats(&arrays, advantage, "advantage", length, READ);
    batch.weight = floats(&arrays, weight, "weight", length, READ);
    batch.target = floats(&arrays, target, "target", length, READ);
    if (mask != Py_None) batch.mask = take(&arrays, mask, "mask", "?", 1, length * outputs, READ);

    const float *w = floats(&arrays, weights, "weights", size, READ);
    float *g = floats(&arrays, out, "gradient", size, WRITE);
    const int64_t *indices = take(&arrays, rows, "rows", "lq", sizeof(int64_t), ANY_SIZE, READ);
    size_t count = arrays.last_size;
    require(&arrays, count > 0, "rows", "is empty");
    for (size_t i = 0; i < count; i++) require(&arrays, (uint64_t)indices[i] < length, "rows", "is out of range");

    Metrics m = {0};
    WITHOUT_GIL(arrays, enough_memory = kernels->gradient(&model, w, &batch, indices, count, &loss, g, &m))
    if (!release(&arrays, enough_memory)) return NULL;
    return Py_BuildValue("ddddd", m.policy_loss, m.value_loss, m.entropy, m.approx_kl, m.clip_fraction);
}

static PyObject *norm(PyObject *self, PyObject *values) {
    Arrays arrays = {0};
    const float *x = padded_floats(&arrays, values, "values", READ);
    double result = arrays.failed ? 0 : kernels->norm(x, arrays.last_size);
    return release(&arrays, 1) ? PyFloat_FromDouble(result) : NULL;
}

static PyObject *adam(PyObject *self, PyObject *arguments) {
    PyObject *weights, *gradient, *mean, *square;
    float factor, epsilon;
    double rate, beta1, beta2;
    long long step;
    if (!PyArg_ParseTuple(arguments, "OOOOfdddfL", &weights, &gradient, &mean, &square, &factor, &rate, &beta1, &beta2,
                          &epsilon, &step))
        return NULL;
    Arrays arrays = {0};
    float *w = padded_floats(&arrays, weights, "weights", WRITE);
    size_t size = arrays.last_size;
    const float *g = floats(&arrays, gradient, "gradient", size, READ);
    float *m = floats(&arrays, mean, "mean", size, WRITE), *v = floats(&arrays, square, "square", size, WRITE);
    require(&arrays, step > 0, "step", "counts from 1");
    WITHOUT_GIL(arrays, kernels->adam(w, g, m, v, size, factor, rate, beta1, beta2, epsilon, (uint64_t)step))
    return release(&arrays, 1) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *rmsprop(PyObject *self, PyObject *arguments) {
    PyObject *weights, *gradient, *square;
    float factor, epsilon;
    double rate, alpha;
    if (!PyArg_ParseTuple(arguments, "OOOfddf", &weights, &gradient, &square, &factor, &rate, &alpha, &epsilon))
        return NULL;
    Arrays arrays = {0};
    float *w = padded_floats(&arrays, weights, "weights", WRITE);
    size_t size = arrays.last_size;
    const float *g = floats(&arrays, gradient, "gradient", size, READ);
    float *v = floats(&arrays, square, "square", size, WRITE);
    WITHOUT_GIL(arrays, kernels->rmsprop(w, g, v, size, factor, rate, alpha, epsilon))
    return release(&arrays, 1) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *of_one_number(float (*function)(float), PyObject *number) {
    double x = PyFloat_AsDouble(number);
    return PyErr_Occurred() ? NULL : PyFloat_FromDouble(function((float)x));
}

static PyObject *exp_of(PyObject *self, PyObject *number) { return of_one_number(kernels->exp, number); }

static PyObject *log_of(PyObject *self, PyObject *number) { return of_one_number(kernels->log, number); }

static PyMethodDef methods[] = {
    {"forward", forward, METH_VARARGS, NULL}, {"gradient", gradient, METH_VARARGS, NULL},
    {"norm", norm, METH_O, NULL},             {"adam", adam, METH_VARARGS, NULL},
    {"rmsprop", rmsprop, METH_VARARGS, NULL}, {"exp", exp_of, METH_O, NULL},
    {"log", log_of, METH_O, NULL},            {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__kernels(void) {
    const char *cpu = getenv("ROLLMQ_CPU");
    kernels = (cpu && !strcmp(cpu, "portable")) || !vector_kernels() ? portable_kernels() : vector_kernels();
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddStringConstant(module, "INSTRUCTIONS", kernels->name) ||
                   PyModule_AddIntConstant(module, "PAD", PAD) ||
                   PyModule_AddIntConstant(module, "GAUSSIAN", GAUSSIAN) ||
                   PyModule_AddIntConstant(module, "BERNOULLI", BERNOULLI) ||
                   PyModule_AddIntConstant(module, "MAX_LAYERS", MAX_LAYERS) ||
                   PyModule_AddIntConstant(module, "MAX_WIDTH", MAX_WIDTH)))
        Py_CLEAR(module);
    return module;
}
