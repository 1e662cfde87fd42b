/* The kernels as the Python module `_kernels`, which _kernels.pyi describes. Every size is checked here. */
#include "arguments.h"

#include "env_steps.h"

/* Raise it with any change to a kernel's bits. A run takes only workers that have the learner's. */
enum { VERSION = 1 };

static const Kernels *kernels;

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

static PyObject *apply(void (*function)(float *, size_t), PyObject *values) {
    Arrays arrays = {0};
    float *x = floats(&arrays, values, "values", ANY_SIZE, WRITE);
    if (!arrays.failed) function(x, arrays.last_size);
    return finish(&arrays, 1);
}

static PyObject *exp_in_place(PyObject *self, PyObject *values) { return apply(kernels->exp, values); }

static PyObject *log_in_place(PyObject *self, PyObject *values) { return apply(kernels->log, values); }

/* Acting. */

static PyObject *all_finite(PyObject *self, PyObject *values) {
    Arrays arrays = {0};
    const Py_buffer *view = take_view(&arrays, values, READ);
    int wide = view && !strcmp(view->format, "d"), finite = 1;
    require(&arrays, view && (wide || !strcmp(view->format, "f")), "values", "has the wrong dtype, or is not aligned");
    for (Py_ssize_t i = 0, count = arrays.failed ? 0 : view->len / view->itemsize; i < count; i++)
        finite &= fabs(wide ? ((const double *)view->buf)[i] : ((const float *)view->buf)[i]) < INFINITY;
    return release(&arrays, 1) ? PyBool_FromLong(finite) : NULL;
}

static PyObject *normalise(PyObject *self, PyObject *arguments) {
    PyObject *table, *values, *features;
    int wide;
    if (!PyArg_ParseTuple(arguments, "OOpO", &table, &values, &wide, &features)) return NULL;
    Arrays arrays = {0};
    const double *t = doubles(&arrays, table, "table", ANY_SIZE, READ);
    size_t width = count_rows(&arrays, "table", 3);
    const float *narrow_x = wide ? NULL : floats(&arrays, values, "values", ANY_SIZE, READ);
    const double *wide_x = wide ? doubles(&arrays, values, "values", ANY_SIZE, READ) : NULL;
    size_t rows = count_rows(&arrays, "values", width);
    float *y = floats(&arrays, features, "features", rows * width, WRITE);
    if (!arrays.failed) kernels->normalise(narrow_x, wide_x, rows, width, t, y);
    return finish(&arrays, 1);
}

static PyObject *forward(PyObject *self, PyObject *arguments) {
    PyObject *widths, *weights, *inputs, *outputs, *units = Py_None;
    int relu, enough_memory = 0;
    if (!PyArg_ParseTuple(arguments, "OpOOO|O", &widths, &relu, &weights, &inputs, &outputs, &units)) return NULL;
    Arrays arrays = {0};
    Mlp mlp = read_mlp(&arrays, widths, relu);
    const float *w = floats(&arrays, weights, "weights", mlp_size(&mlp), READ);
    const float *u = units == Py_None ? NULL : floats(&arrays, units, "units", 4 * mlp.widths[mlp.layers], READ);
    const float *x = floats(&arrays, inputs, "inputs", ANY_SIZE, READ);
    size_t rows = count_rows(&arrays, "inputs", mlp.widths[0]);
    float *y = floats(&arrays, outputs, "outputs", rows * mlp.widths[mlp.layers], WRITE);
    WITHOUT_GIL(arrays, enough_memory = kernels->forward(&mlp, w, u, x, rows, y))
    return finish(&arrays, enough_memory);
}

static Distribution read_distribution(Arrays *arrays, PyObject *entries, PyObject *ranges, Py_ssize_t width) {
    Distribution d = {.entry = take(arrays, entries, "entries", "il", sizeof(int32_t), ANY_SIZE, READ)};
    d.entries = count_rows(arrays, "entries", 3), d.width = (size_t)width;
    require(arrays, d.entries > 0 && width > 0 && width <= INT32_MAX, "entries", "has none, or no columns");
    for (size_t i = 0; i < d.entries; i++) {
        Entry e = d.entry[i];
        int inside = e.column >= 0 && e.column + (int64_t)(e.head < 0 ? 1 : e.head) <= width;
        inside &= e.head == GAUSSIAN ? e.std_column >= 0 && e.std_column < width : e.head == BERNOULLI || e.head > 0;
        require(arrays, inside, "entries", "has one of no known kind, or beyond the parameters");
    }
    d.ranges = floats(arrays, ranges, "ranges", 2 * d.entries, READ);
    return d;
}

static PyObject *noise(PyObject *self, PyObject *arguments) {
    PyObject *entries, *ranges, *keys, *steps, *out;
    Py_ssize_t width;
    if (!PyArg_ParseTuple(arguments, "(OOn)OOO", &entries, &ranges, &width, &keys, &steps, &out)) return NULL;
    Arrays arrays = {0};
    Distribution d = read_distribution(&arrays, entries, ranges, width);
    const uint64_t *k = take(&arrays, keys, "keys", "LQ", sizeof(uint64_t), ANY_SIZE, READ);
    size_t rows = arrays.last_size;
    const uint64_t *s = take(&arrays, steps, "steps", "LQ", sizeof(uint64_t), rows, READ);
    float *y = floats(&arrays, out, "noise", rows * d.width, WRITE);
    if (!arrays.failed) kernels->noise(&d, k, s, rows, y);
    return finish(&arrays, 1);
}

static PyObject *sample_or_logp(PyObject *arguments, int samples) {
    PyObject *entries, *ranges, *squash, *params, *given, *out;
    Py_ssize_t width;
    if (!PyArg_ParseTuple(arguments, "(OOn)OOOO", &entries, &ranges, &width, &squash, &params, &given, &out))
        return NULL;
    Arrays arrays = {0};
    Distribution d = read_distribution(&arrays, entries, ranges, width);
    const float *p = floats(&arrays, params, "params", ANY_SIZE, READ);
    size_t rows = count_rows(&arrays, "params", d.width);
    if (squash != Py_None) d.squash = flags(&arrays, squash, "squash", rows);
    size_t given_size = rows * (samples ? d.width : d.entries);
    const float *x = floats(&arrays, given, samples ? "noise" : "actions", given_size, READ);
    float *y = floats(&arrays, out, samples ? "actions" : "logp", rows * (samples ? d.entries : 1), WRITE);
    int finite = !arrays.failed && samples && kernels->sample(&d, p, x, rows, y);
    if (!arrays.failed && !samples) kernels->logp(&d, p, x, rows, y);
    return samples ? (release(&arrays, 1) ? PyBool_FromLong(finite) : NULL) : finish(&arrays, 1);
}

static PyObject *sample(PyObject *self, PyObject *arguments) { return sample_or_logp(arguments, 1); }

static PyObject *logp(PyObject *self, PyObject *arguments) { return sample_or_logp(arguments, 0); }

/* Getting ready for an update. */

static PyObject *orthonormalise(PyObject *self, PyObject *arguments) {
    PyObject *vectors;
    Py_ssize_t width;
    if (!PyArg_ParseTuple(arguments, "On", &vectors, &width)) return NULL;
    Arrays arrays = {0};
    float *x = floats(&arrays, vectors, "vectors", ANY_SIZE, WRITE);
    require(&arrays, width > 0 && width % PAD == 0, "width", "is not padded");
    size_t count = count_rows(&arrays, "vectors", (size_t)width);
    WITHOUT_GIL(arrays, kernels->orthonormalise(x, count, (size_t)width))
    return finish(&arrays, 1);
}

static PyObject *moments(PyObject *self, PyObject *arguments) {
    PyObject *values, *mean, *variance;
    if (!PyArg_ParseTuple(arguments, "OOO", &values, &mean, &variance)) return NULL;
    Arrays arrays = {0};
    double *m = doubles(&arrays, mean, "mean", ANY_SIZE, WRITE);
    size_t width = arrays.last_size;
    double *v = doubles(&arrays, variance, "variance", width, WRITE);
    const double *x = doubles(&arrays, values, "values", ANY_SIZE, READ);
    size_t rows = count_rows(&arrays, "values", width);
    WITHOUT_GIL(arrays, kernels->moments(x, rows, width, m, v))
    return finish(&arrays, 1);
}

static PyObject *vtrace(PyObject *self, PyObject *arguments) {
    PyObject *reward, *value, *next_value, *weight, *terminated, *last, *target, *advantage;
    double gamma, lambda;
    if (!PyArg_ParseTuple(arguments, "(OOOOOO)ddOO", &reward, &value, &next_value, &weight, &terminated, &last, &gamma,
                          &lambda, &target, &advantage))
        return NULL;
    Arrays arrays = {0};
    Trajectories batch = {.reward = floats(&arrays, reward, "reward", ANY_SIZE, READ)};
    batch.rows = arrays.last_size;
    batch.value = floats(&arrays, value, "value", batch.rows, READ);
    batch.next_value = floats(&arrays, next_value, "next_value", batch.rows, READ);
    batch.weight = floats(&arrays, weight, "weight", batch.rows, READ);
    batch.terminated = flags(&arrays, terminated, "terminated", batch.rows);
    batch.last = flags(&arrays, last, "last", batch.rows);
    float *t = floats(&arrays, target, "target", batch.rows, WRITE);
    float *a = floats(&arrays, advantage, "advantage", batch.rows, WRITE);
    WITHOUT_GIL(arrays, kernels->vtrace(&batch, gamma, lambda, t, a))
    return finish(&arrays, 1);
}

/* Gradients. */

static Part read_part(Arrays *arrays, Py_ssize_t first, Py_ssize_t stop, size_t count) {
    require(arrays, 0 <= first && first < stop && (size_t)stop <= count, "rows", "is empty, or lacks that part");
    return (Part){(size_t)first, (size_t)stop, count};
}

static PyObject *finish_with_metrics(Arrays *arrays, int enough_memory, const double *sums) {
    return release(arrays, enough_memory) ? Py_BuildValue("ddddd", sums[0], sums[1], sums[2], sums[3], sums[4]) : NULL;
}

/* How many features each of these rows has. A critic takes them all, and may have more than the actor. */
static size_t read_feature_width(Arrays *arrays, PyObject *features, size_t rows, const Mlp *actor) {
    floats(arrays, features, "features", ANY_SIZE, READ);
    size_t width = rows ? arrays->last_size / rows : 0;
    require(arrays, actor->widths[0] <= width && width <= MAX_WIDTH, "features", "has too few or too many in a row");
    return arrays->failed ? actor->widths[0] : width;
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

static PyObject *actor_critic(PyObject *self, PyObject *arguments) {
    PyObject *widths, *heads, *units, *features, *actions, *mask, *logp, *advantage, *weight, *target;
    PyObject *weights, *rows, *out;
    Py_ssize_t first, stop;
    int relu, enough_memory = 0;
    Loss loss;
    if (!PyArg_ParseTuple(arguments, "(OpOO)(OOOOOOO)(fffp)OOnnO", &widths, &relu, &heads, &units, &features, &actions,
                          &mask, &logp, &advantage, &weight, &target, &loss.clip, &loss.vf_coef, &loss.ent_coef,
                          &loss.standardise, &weights, &rows, &first, &stop, &out))
        return NULL;
    Arrays arrays = {0};
    ActorCritic model = read_model(&arrays, widths, relu, heads, units);
    size_t outputs = model.actor.widths[model.actor.layers];

    Experience batch = {.logp = floats(&arrays, logp, "logp", ANY_SIZE, READ)};
    size_t length = arrays.last_size;
    model.critic.widths[0] = read_feature_width(&arrays, features, length, &model.actor);
    batch.features = floats(&arrays, features, "features", length * model.critic.widths[0], READ);
    batch.actions = floats(&arrays, actions, "actions", length * model.entries, READ);
    batch.advantage = floats(&arrays, advantage, "advantage", length, READ);
    batch.weight = floats(&arrays, weight, "weight", length, READ);
    batch.target = floats(&arrays, target, "target", length, READ);
    if (mask != Py_None) batch.mask = flags(&arrays, mask, "mask", length * outputs);

    size_t size = mlp_size(&model.actor) + mlp_size(&model.critic) + padded(outputs);
    const float *w = floats(&arrays, weights, "weights", size, READ);
    float *g = floats(&arrays, out, "gradient", size, WRITE);
    const int64_t *indices = integers(&arrays, rows, "rows", ANY_SIZE, READ);
    Part part = read_part(&arrays, first, stop, arrays.last_size);
    for (size_t i = 0; i < part.count; i++) require(&arrays, (uint64_t)indices[i] < length, "rows", "is out of range");

    double sums[METRICS] = {0};
    WITHOUT_GIL(arrays, enough_memory = kernels->actor_critic(&model, w, &batch, indices, part, &loss, g, sums))
    return finish_with_metrics(&arrays, enough_memory, sums);
}

/* `given` are in the order of the fields. Afterwards `last_size` is the number of rows. */
static Transitions read_transitions(Arrays *arrays, PyObject *const *given, size_t inputs, size_t entries) {
    Transitions batch = {.reward = floats(arrays, given[2], "reward", ANY_SIZE, READ)};
    size_t rows = arrays->last_size;
    batch.features = floats(arrays, given[0], "features", rows * inputs, READ);
    batch.actions = floats(arrays, given[1], "actions", rows * entries, READ);
    batch.next_features = floats(arrays, given[4], "next_features", rows * inputs, READ);
    batch.discount = floats(arrays, given[3], "discount", rows, READ);
    return batch;
}

static PyObject *q_learning(PyObject *self, PyObject *arguments) {
    PyObject *widths, *given[5], *next_mask, *weights, *targets, *out;
    Py_ssize_t first, stop;
    int relu, enough_memory = 0;
    if (!PyArg_ParseTuple(arguments, "(Op)(OOOOO)OOOnnO", &widths, &relu, given, given + 1, given + 2, given + 3,
                          given + 4, &next_mask, &weights, &targets, &first, &stop, &out))
        return NULL;
    Arrays arrays = {0};
    Mlp mlp = read_mlp(&arrays, widths, relu);
    Transitions batch = read_transitions(&arrays, given, mlp.widths[0], 1);
    Part part = read_part(&arrays, first, stop, arrays.last_size);
    size_t choices = mlp.widths[mlp.layers];
    for (size_t i = 0; i < part.count; i++)
        require(&arrays, batch.actions[i] >= 0 && batch.actions[i] < (float)choices, "actions", "is out of range");
    const uint8_t *mask = flags(&arrays, next_mask, "next_mask", part.count * choices);
    const float *w = floats(&arrays, weights, "weights", mlp_size(&mlp), READ);
    const float *t = floats(&arrays, targets, "targets", mlp_size(&mlp), READ);
    float *g = floats(&arrays, out, "gradient", mlp_size(&mlp), WRITE);

    double sums[METRICS] = {0};
    WITHOUT_GIL(arrays, enough_memory = kernels->q_learning(&mlp, w, t, &batch, mask, part, g, sums))
    return finish_with_metrics(&arrays, enough_memory, sums);
}

static PyObject *soft_actor_critic(PyObject *self, PyObject *arguments) {
    PyObject *widths, *columns, *given[5], *noise, *weights, *targets, *out;
    Py_ssize_t first, stop;
    int relu, enough_memory = 0;
    SoftActorCritic m;
    if (!PyArg_ParseTuple(arguments, "(OpO(ff))(OOOOO)OOOnnO", &widths, &relu, &columns, &m.lowest_log_std,
                          &m.highest_log_std, given, given + 1, given + 2, given + 3, given + 4, &noise, &weights,
                          &targets, &first, &stop, &out))
        return NULL;
    Arrays arrays = {0};
    m.critic = m.actor = read_mlp(&arrays, widths, relu);
    m.columns = take(&arrays, columns, "columns", "il", sizeof(int32_t), ANY_SIZE, READ);
    m.entries = count_rows(&arrays, "columns", 2);
    for (size_t i = 0; i < 2 * m.entries; i++)
        require(&arrays, (size_t)m.columns[i] < m.actor.widths[m.actor.layers], "columns", "is out of range");
    floats(&arrays, given[2], "reward", ANY_SIZE, READ);
    size_t inputs = read_feature_width(&arrays, given[0], arrays.last_size, &m.actor);
    m.critic.widths[0] = inputs + m.entries, m.critic.widths[m.critic.layers] = 1;
    size_t size = mlp_size(&m.actor) + 2 * mlp_size(&m.critic) + PAD;

    Transitions batch = read_transitions(&arrays, given, inputs, m.entries);
    Part part = read_part(&arrays, first, stop, arrays.last_size);
    const float *n = floats(&arrays, noise, "noise", 2 * part.count * m.entries, READ);
    const float *w = floats(&arrays, weights, "weights", size, READ);
    const float *t = floats(&arrays, targets, "targets", 2 * mlp_size(&m.critic), READ);
    float *g = floats(&arrays, out, "gradient", size, WRITE);

    double sums[METRICS] = {0};
    WITHOUT_GIL(arrays, enough_memory = kernels->soft_actor_critic(&m, w, t, &batch, n, part, g, sums))
    return finish_with_metrics(&arrays, enough_memory, sums);
}

/* Steps of the weights. */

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
    return finish(&arrays, 1);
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
    return finish(&arrays, 1);
}

static PyObject *polyak(PyObject *self, PyObject *arguments) {
    PyObject *targets, *weights;
    float share;
    if (!PyArg_ParseTuple(arguments, "OOf", &targets, &weights, &share)) return NULL;
    Arrays arrays = {0};
    float *t = padded_floats(&arrays, targets, "targets", WRITE);
    const float *w = floats(&arrays, weights, "weights", arrays.last_size, READ);
    WITHOUT_GIL(arrays, kernels->polyak(t, w, arrays.last_size, share))
    return finish(&arrays, 1);
}

#define METHOD(name) {#name, name, METH_VARARGS, NULL}

static PyMethodDef methods[] = {
    {"exp", exp_in_place, METH_O, NULL}, {"log", log_in_place, METH_O, NULL}, {"norm", norm, METH_O, NULL},
    {"all_finite", all_finite, METH_O, NULL},
    METHOD(normalise), METHOD(forward), METHOD(noise), METHOD(sample), METHOD(logp), METHOD(step_envs),
    METHOD(orthonormalise), METHOD(moments), METHOD(vtrace),
    METHOD(actor_critic), METHOD(q_learning), METHOD(soft_actor_critic),
    METHOD(adam), METHOD(rmsprop), METHOD(polyak),
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_size = -1, .m_methods = methods};

/* The widest that the CPU has, unless the user names a narrower set. */
static const Kernels *choose_kernels(const char *wanted) {
    const Kernels *sets[] = {portable_kernels(), vector_kernels(), avx512_kernels()}, *chosen = NULL;
    for (size_t set = 0; set < sizeof sets / sizeof *sets && sets[set]; set++) {
        chosen = sets[set];
        if (wanted && !strcmp(wanted, chosen->name)) break;
    }
    return chosen;
}

PyMODINIT_FUNC PyInit__kernels(void) {
    kernels = choose_kernels(getenv("ROLLMQ_CPU"));
    if (!(dtype_name = PyUnicode_InternFromString("dtype"))) return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddStringConstant(module, "INSTRUCTIONS", kernels->name) ||
                   PyModule_AddIntMacro(module, VERSION) || PyModule_AddIntMacro(module, PAD) ||
                   PyModule_AddIntMacro(module, GAUSSIAN) || PyModule_AddIntMacro(module, BERNOULLI) ||
                   PyModule_AddIntMacro(module, MAX_LAYERS) || PyModule_AddIntMacro(module, MAX_WIDTH)))
        Py_CLEAR(module);
    return module;
}
