/* A model with a variable of each kind, for FMI 2 or 3, that can be told to misbehave. __init__.py names the variables. */

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

enum { FORCE, GEAR, BRAKE, MODE, PLACE, GAIN, SEEN_GEAR, SEEN_BRAKE, CLOCK, FAULT, ALL_STEPS, ALIVE, VECTOR, COUNT = 14 };
enum { OK, WARNING, DISCARD, ERROR, FATAL, ENDS, GIVES_NAN };

typedef struct {
    double values[COUNT], stop;
    int initialising, running, ended;
    void (*log2)(void *, const char *, int, const char *, const char *, ...);
    void (*log3)(void *, int, const char *, const char *);
} Model;

static int all_steps, alive;

static Model *create(void) {
    Model *model = calloc(1, sizeof *model);
    model->values[GAIN] = 1;
    alive++;
    return model;
}

static void destroy(Model *model) {
    alive--;
    free(model);
}

static int get(Model *model, unsigned reference, double *value) {
    *value = reference == ALL_STEPS ? all_steps : reference == ALIVE ? alive : model->values[reference];
    return OK;
}

/* As strict as the standard about when a variable may be set, and about its bounds. */
static int set(Model *model, unsigned reference, double value) {
    bool is_input = reference <= MODE || reference >= VECTOR;
    if (is_input ? !(model->initialising || model->running) : model->running && reference != GAIN) return ERROR;
    if (reference == FORCE && fabs(value) > 0.1) return ERROR;
    model->values[reference] = value;
    return OK;
}

static int step(Model *model, double time, double seconds) {
    double *values = model->values;
    if (!model->running || fabs(time - values[CLOCK]) > 1e-9 || time + seconds > model->stop) return ERROR;
    all_steps++;
    values[CLOCK] = time + seconds;
    values[PLACE] += values[GAIN] * values[FORCE] * seconds;
    values[SEEN_GEAR] = values[GEAR];
    values[SEEN_BRAKE] = values[BRAKE];
    int fault = values[CLOCK] > 2.5 ? values[FAULT] : OK;
    if (fault == GIVES_NAN) values[PLACE] = NAN;
    model->ended = fault == ENDS;
    if (fault >= WARNING && fault <= FATAL) {
        if (model->log2) model->log2(NULL, "probe", fault, "solver", "no convergence in %d tries", 7);
        if (model->log3) model->log3(NULL, fault, "solver", "no convergence in 7 tries");
        return fault;
    }
    return model->ended && FMI == 2 ? DISCARD : OK;
}

static int initialise(Model *model, double start, double stop) {
    model->values[CLOCK] = start;
    model->stop = stop;
    return OK;
}

static int run(Model *model) {
    model->initialising = 0;
    model->running = 1;
    return model->values[GAIN] == 13 ? ERROR : OK;
}

/* One reference at a time, which for an array has `size` values. */
#define ACCESSORS(getter, setter, type, size, ...)                                               \
    int getter(Model *model, const unsigned *references, size_t count, type *values __VA_ARGS__) { \
        for (size_t i = 0; i < size; i++) {                                                      \
            double value;                                                                        \
            get(model, *references + i, &value);                                                 \
            values[i] = value;                                                                   \
        }                                                                                        \
        return OK;                                                                               \
    }                                                                                            \
    int setter(Model *model, const unsigned *references, size_t count, type *values __VA_ARGS__) { \
        int status = OK;                                                                         \
        for (size_t i = 0; i < size; i++) status |= set(model, *references + i, values[i]);      \
        return status;                                                                           \
    }

#if FMI == 2
Model *fmi2Instantiate(char *name, int type, char *guid, char *resources, void **callbacks, int visible, int logs) {
    Model *model = create();
    model->log2 = callbacks[0];
    return model;
}
void fmi2FreeInstance(Model *model) { destroy(model); }
int fmi2SetupExperiment(Model *model, int has_tolerance, double tolerance, double start, int has_stop, double stop) {
    return initialise(model, start, stop);
}
int fmi2EnterInitializationMode(Model *model) { return model->initialising++; }
int fmi2ExitInitializationMode(Model *model) { return run(model); }
int fmi2Terminate(Model *model) { return OK; }
int fmi2DoStep(Model *model, double time, double seconds, int no_rollback) { return step(model, time, seconds); }
int fmi2GetBooleanStatus(Model *model, int kind, int *value) {
    *value = model->ended;
    return OK;
}
ACCESSORS(fmi2GetReal, fmi2SetReal, double, 1)
ACCESSORS(fmi2GetInteger, fmi2SetInteger, int, 1)
ACCESSORS(fmi2GetBoolean, fmi2SetBoolean, int, 1)
#else
Model *fmi3InstantiateCoSimulation(char *name, char *token, char *resources, bool visible, bool logs, bool events,
                                   bool early, void *required, size_t count, void *environment, void *log) {
    Model *model = create();
    model->log3 = log;
    return model;
}
void fmi3FreeInstance(Model *model) { destroy(model); }
int fmi3EnterInitializationMode(Model *model, bool has_tolerance, double tolerance, double start, bool has_stop,
                                double stop) {
    return model->initialising++ | initialise(model, start, stop);
}
int fmi3ExitInitializationMode(Model *model) { return run(model); }
int fmi3Terminate(Model *model) { return OK; }
int fmi3DoStep(Model *model, double time, double seconds, bool no_rollback, bool *event, bool *ends) {
    int status = step(model, time, seconds);
    *ends = model->ended;
    return status;
}
ACCESSORS(fmi3GetFloat64, fmi3SetFloat64, double, size, , size_t size)
ACCESSORS(fmi3GetInt32, fmi3SetInt32, int32_t, size, , size_t size)
ACCESSORS(fmi3GetInt64, fmi3SetInt64, int64_t, size, , size_t size)
ACCESSORS(fmi3GetBoolean, fmi3SetBoolean, bool, size, , size_t size)
#endif
