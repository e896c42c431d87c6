/* The table of what vecenv._C exports. */
#define VECENV_MODULE_FILE
#include "core.h"

static PyMethodDef functions[] = {
    {"map_file", map_file, METH_VARARGS, NULL},
    {"read_infos", read_infos, METH_VARARGS, NULL},
    {"call_recycling", METHOD(call_recycling), METH_FASTCALL, NULL},
    {"allow_spare_bytes", allow_spare_bytes, METH_O, NULL},
    {"control_bytes", control_bytes, METH_O, NULL},
    {"start_watchdog", start_watchdog, METH_VARARGS, NULL},
    {"reach_barrier", reach_barrier, METH_VARARGS, NULL},
    {"load_port", load_port, METH_VARARGS, NULL},
    {"port_at", port_at, METH_O, NULL},
    {"holds_addresses", holds_addresses, METH_O, NULL},
    {"state_fields", state_fields, METH_VARARGS, NULL},
    {"minigrid_levels", minigrid_levels, METH_NOARGS, NULL},
    {"babyai_levels", babyai_levels, METH_NOARGS, NULL},
    {"minigrid_tiles", minigrid_tiles, METH_VARARGS, NULL},
    {"targets", compute_targets, METH_VARARGS, NULL},
    {"standardise_advantages", standardise_advantages, METH_VARARGS, NULL},
    {"action_noise", action_noise, METH_VARARGS, NULL},
    {"deal_minibatches", deal_minibatches, METH_VARARGS, NULL},
    {"add_to_hashes", add_to_hashes, METH_VARARGS, NULL},
    {"count_visits", count_visits, METH_VARARGS, NULL},
    {"normalize", normalize, METH_VARARGS, NULL},
    {"update_moments", update_moments, METH_VARARGS, NULL},
    {"append_step", METHOD(append_step), METH_FASTCALL, NULL},
    {"amend_step", METHOD(amend_step), METH_FASTCALL, NULL},
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "vecenv._C",
    .m_size = -1,
    .m_methods = functions,
};

static int add_float(PyObject *module, const char *name, double number) {
    PyObject *value = PyFloat_FromDouble(number);
    int status = PyModule_AddObjectRef(module, name, value);
    Py_XDECREF(value);
    return status;
}

PyMODINIT_FUNC PyInit__C(void) {
    import_array();
    PyTypeObject *types[] = {&CodecType,    &EpisodesType,      &InfoWriterType,
                             &StepperType,  &NativeStepperType, &ActionWriterType,
                             &GathererType, &ParentChannelType, &WorkerChannelType,
                             &ExchangeType, &ThreadPoolType,    &NetworkType,
                             &CollectorType};
    PyObject *module = PyModule_Create(&definition);
    for (size_t i = 0; module && i < sizeof types / sizeof *types; i++) {
        if (PyModule_AddType(module, types[i]) < 0) Py_CLEAR(module);
    }
    if (module && (PyModule_AddIntMacro(module, RECYCLED_BYTES) < 0 ||
                   add_float(module, "LARGEST_REWARD", LARGEST_REWARD) < 0 ||
                   add_float(module, "NORMALIZE_CLIP", NORMALIZE_CLIP) < 0 ||
                   add_float(module, "NORMALIZE_EPSILON", NORMALIZE_EPSILON) < 0)) {
        Py_CLEAR(module);
    }
    return module;
}
