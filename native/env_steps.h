/* The inner loop of the fast path: it steps Python envs, and copies their ordinary results into the rollout buffer. */

/* The buffer's columns of integers, as workers/rollout/buffer.py lays them out. The first stay along a trajectory. */
enum { STEP_COLUMN = 8, T_COLUMN, INTEGER_COLUMNS };

/* What makes a result ordinary. */
typedef struct {
    PyObject *array_type, *dtype, *number_types, *mask_key;
    const Py_buffer *obs; /* the buffer's column */
} Expected;

static PyObject *dtype_name; /* set when the module is imported */

static int is_one_row(const Py_buffer *value, const Py_buffer *column) {
    if (value->ndim != column->ndim - 1 || value->itemsize != column->itemsize) return 0;
    return !value->ndim || !memcmp(value->shape, column->shape + 1, (size_t)value->ndim * sizeof *value->shape);
}

/* Copies the observation and the reward if the episode goes on and all is as expected. May set an exception. */
static int take_if_ordinary(PyObject *result, const Expected *expected, char *obs, float *reward) {
    if (!PyTuple_Check(result) || PyTuple_Size(result) != 5) return 0;
    PyObject *value = PyTuple_GetItem(result, 0), *number = PyTuple_GetItem(result, 1);
    PyObject *info = PyTuple_GetItem(result, 4);
    if (PyObject_IsTrue(PyTuple_GetItem(result, 2)) || PyObject_IsTrue(PyTuple_GetItem(result, 3))) return 0;
    if (info != Py_None && (!PyDict_Check(info) || PyDict_Contains(info, expected->mask_key))) return 0;
    if (!PyFloat_Check(number) && PyObject_IsInstance(number, expected->number_types) != 1) return 0;
    double amount = PyFloat_AsDouble(number);
    if (PyErr_Occurred() || !(amount > -3e38 && amount < 3e38)) return 0;

    Py_buffer view;
    if ((PyObject *)Py_TYPE(value) != expected->array_type) return 0;
    PyObject *dtype = PyObject_GetAttr(value, dtype_name); /* quicker than asking for the buffer's format */
    Py_XDECREF(dtype);
    if (dtype != expected->dtype || PyObject_GetBuffer(value, &view, PyBUF_C_CONTIGUOUS)) return 0;
    int fits = is_one_row(&view, expected->obs);
    if (fits) memcpy(obs, view.buf, (size_t)view.len), *reward = (float)amount;
    PyBuffer_Release(&view);
    return fits;
}

/* Takes the exception that an env has raised, unless it is one that must end the worker. */
static PyObject *caught_error(void) {
    if (!PyErr_ExceptionMatches(PyExc_Exception) && !PyErr_ExceptionMatches(PyExc_SystemExit)) return NULL;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return error;
}

static PyObject *step_envs(PyObject *self, PyObject *arguments) {
    PyObject *steps, *slots, *cell, *pending, *meta, *rewards, *obs, *actions;
    Py_ssize_t size, index;
    Expected expected;
    if (!PyArg_ParseTuple(arguments, "(OOOO)(O!OOO)OOOnO!n", &expected.array_type, &expected.dtype,
                          &expected.number_types, &expected.mask_key, &PyList_Type, &steps, &slots, &cell, &pending,
                          &meta, &rewards, &obs, &size, &PyList_Type, &actions, &index))
        return NULL;
    Arrays arrays = {0};
    const Py_ssize_t count = PyList_Size(steps);
    const int64_t *slot = integers(&arrays, slots, "slots", (size_t)count, READ);
    volatile int64_t *watched = integers(&arrays, cell, "cell", 1, WRITE); /* another process reads it */
    int64_t *last = integers(&arrays, pending, "pending", (size_t)count, WRITE);
    int64_t *columns = integers(&arrays, meta, "meta", ANY_SIZE, WRITE);
    const Py_ssize_t capacity = (Py_ssize_t)count_rows(&arrays, "meta", INTEGER_COLUMNS);
    float *reward = floats(&arrays, rewards, "rewards", (size_t)capacity, WRITE);
    require(&arrays, index >= 0 && index <= count && PyList_Size(actions) == count, "actions", "has the wrong size");
    require(&arrays, size >= 0 && capacity > 0 && count - index <= capacity - size, "meta", "has no room");
    expected.obs = take_column(&arrays, obs, "obs", (size_t)capacity, WRITE);

    for (; !arrays.failed && index < count; index++, size++) {
        const int64_t earlier = last[index];
        PyObject *step = PyList_GetItem(steps, index), *action = step ? PyList_GetItem(actions, index) : NULL;
        arrays.failed = !action;
        require(&arrays, earlier >= 0 && earlier < size, "pending", "is out of range");
        if (arrays.failed) break;
        *watched = slot[index];
        PyObject *result = PyObject_CallFunctionObjArgs(step, action, NULL);
        char *row = (char *)expected.obs->buf + size * (expected.obs->len / capacity);
        if (!result || !take_if_ordinary(result, &expected, row, reward + size)) {
            PyObject *outcome = result ? result : caught_error();
            if (outcome) PyErr_Clear(); /* Python looks at the result again, and says what is wrong with it */
            release(&arrays, 1);
            return outcome ? Py_BuildValue("nNO", index, outcome, result ? Py_False : Py_True) : NULL;
        }
        Py_DECREF(result);
        for (Py_ssize_t column = 0; column < INTEGER_COLUMNS; column++)
            columns[column * capacity + size] = columns[column * capacity + earlier] + (column >= STEP_COLUMN);
        last[index] = size;
    }
    return release(&arrays, 1) ? Py_BuildValue("nOO", count, Py_None, Py_False) : NULL;
}
