/* A water tank with a pump and a leak, as an FMI 2 co-simulation FMU. tank.xml describes its variables. */

#include <math.h>
#include <stdlib.h>

#include "fmi2Functions.h"

enum { PUMP, LEVEL, TARGET, LEAK, VARIABLES };
enum { SUBSTEPS = 10 };

fmi2Component fmi2Instantiate(fmi2String name, fmi2Type type, fmi2String guid, fmi2String resources,
                              const fmi2CallbackFunctions *callbacks, fmi2Boolean visible, fmi2Boolean logging) {
    double *tank = calloc(VARIABLES, sizeof *tank);
    if (tank) {
        tank[LEVEL] = 0.5;
        tank[TARGET] = 1.0;
        tank[LEAK] = 0.1;
    }
    return tank;
}

void fmi2FreeInstance(fmi2Component tank) { free(tank); }

fmi2Status fmi2SetupExperiment(fmi2Component tank, fmi2Boolean has_tolerance, fmi2Real tolerance, fmi2Real start,
                               fmi2Boolean has_stop, fmi2Real stop) {
    return fmi2OK;
}

fmi2Status fmi2EnterInitializationMode(fmi2Component tank) { return fmi2OK; }
fmi2Status fmi2ExitInitializationMode(fmi2Component tank) { return fmi2OK; }
fmi2Status fmi2Terminate(fmi2Component tank) { return fmi2OK; }

fmi2Status fmi2GetReal(fmi2Component tank, const fmi2ValueReference references[], size_t count, fmi2Real values[]) {
    for (size_t i = 0; i < count; i++) {
        if (references[i] >= VARIABLES) return fmi2Error;
        values[i] = ((double *)tank)[references[i]];
    }
    return fmi2OK;
}

fmi2Status fmi2SetReal(fmi2Component tank, const fmi2ValueReference references[], size_t count,
                       const fmi2Real values[]) {
    for (size_t i = 0; i < count; i++) {
        if (references[i] >= VARIABLES) return fmi2Error;
        ((double *)tank)[references[i]] = values[i];
    }
    return fmi2OK;
}

/* The water leaves by Torricelli's law. */
fmi2Status fmi2DoStep(fmi2Component instance, fmi2Real time, fmi2Real seconds, fmi2Boolean no_rollback) {
    double *tank = instance;
    for (int i = 0; i < SUBSTEPS; i++) {
        double rise = 0.3 * tank[PUMP] - tank[LEAK] * sqrt(tank[LEVEL]);
        tank[LEVEL] = fmax(tank[LEVEL] + rise * seconds / SUBSTEPS, 0);
    }
    return fmi2OK;
}
