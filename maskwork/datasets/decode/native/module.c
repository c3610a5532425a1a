/* The kernels as Python functions. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernels.h"

static PyObject *py_cut_jpeg(PyObject *module, PyObject *args) {
    Py_buffer data;
    Box box;
    if (!PyArg_ParseTuple(args, "y*iiii", &data, &box.top, &box.left, &box.height, &box.width))
        return NULL;
    size_t size;
    PyThreadState *thread = PyEval_SaveThread();
    uint8_t *cut = cut_jpeg(data.buf, data.len, &box, &size);
    PyEval_RestoreThread(thread);
    PyBuffer_Release(&data);
    if (!cut)
        Py_RETURN_NONE;
    PyObject *result = Py_BuildValue("y#(iiii)", cut, (Py_ssize_t)size, box.top, box.left, box.height, box.width);
    free(cut);
    return result;
}

static PyMethodDef portable[] = {
    {"cut_jpeg", py_cut_jpeg, METH_VARARGS,
     "cut_jpeg(data, top, left, height, width): a JPEG that covers the box, and the box that it holds; or None."},
    {NULL},
};

#ifdef __x86_64__
typedef struct {
    Py_buffer view;
    Pixels pixels;
} Array;

/* An argument's converter. If a later argument is refused, Python calls it again without an object. */
static int to_array(PyObject *object, Array *array, int flags) {
    Py_buffer *view = &array->view;
    if (!object) {
        PyBuffer_Release(view);
        return 1;
    }
    if (PyObject_GetBuffer(object, view, flags))
        return 0;
    if (view->ndim == 3 && !strcmp(view->format, "B") && view->shape[2] == 3 && view->strides[2] == 1 && view->len &&
        (view->strides[1] == 3 || view->shape[1] == 1)) {
        array->pixels = (Pixels){view->buf, view->shape[0], view->shape[1], view->strides[0]};
        return Py_CLEANUP_SUPPORTED;
    }
    PyBuffer_Release(view);
    PyErr_SetString(PyExc_ValueError, "pixels must be uint8 [H, W, 3], not empty, and adjacent within a row");
    return 0;
}

static int to_source(PyObject *object, void *array) { return to_array(object, array, PyBUF_RECORDS_RO); }

static int to_target(PyObject *object, void *array) { return to_array(object, array, PyBUF_RECORDS); }

/* Let go of the arrays, and raise `error` if there is one. */
static PyObject *conclude(Array *from, Array *to, PyObject *error, const char *message) {
    PyBuffer_Release(&from->view);
    PyBuffer_Release(&to->view);
    return error ? PyErr_Format(error, "%s", message) : Py_BuildValue("");
}

static PyObject *py_resize(PyObject *module, PyObject *args) {
    Array from, to;
    if (!PyArg_ParseTuple(args, "O&O&", to_source, &from, to_target, &to))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    bool done = resize(from.pixels, to.pixels);
    PyEval_RestoreThread(thread);
    return conclude(&from, &to, done ? NULL : PyExc_MemoryError, "too little memory to resize a picture");
}

static PyObject *py_mirror(PyObject *module, PyObject *args) {
    Array from, to;
    if (!PyArg_ParseTuple(args, "O&O&", to_source, &from, to_target, &to))
        return NULL;
    bool fits = from.pixels.height == to.pixels.height && from.pixels.width == to.pixels.width;
    if (fits)
        mirror(from.pixels, to.pixels);
    return conclude(&from, &to, fits ? NULL : PyExc_ValueError, "a mirror image must have its source's size");
}

static PyObject *py_warp(PyObject *module, PyObject *args) {
    Array from, to;
    double m[6];
    uint8_t fill[3];
    if (!PyArg_ParseTuple(args, "O&O&(dddddd)(bbb)", to_source, &from, to_target, &to, m, m + 1, m + 2, m + 3, m + 4,
                          m + 5, fill, fill + 1, fill + 2))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    bool done = warp(from.pixels, to.pixels, m, fill);
    PyEval_RestoreThread(thread);
    return conclude(&from, &to, done ? NULL : PyExc_MemoryError, "too little memory to warp a picture");
}

static PyObject *py_levels(PyObject *module, PyObject *args) {
    PyObject *source;
    Py_buffer from, line, to;
    Py_ssize_t height, width;
    if (!PyArg_ParseTuple(args, "Oy*w*nn", &source, &line, &to, &height, &width))
        return NULL;
    if (!PyObject_GetBuffer(source, &from, PyBUF_RECORDS_RO)) {
        const char *format = from.format + (from.format[0] == '=' || from.format[0] == '<');
        Py_ssize_t bands = from.ndim == 3 && from.len ? from.shape[2] : 0;
        if (!bands || (strcmp(format, "H") && strcmp(format, "f")) || (bands > 1 && from.strides[2] != from.itemsize) ||
            (from.shape[1] > 1 && from.strides[1] != bands * from.itemsize) || line.len != 8 * bands || height < 1 ||
            width < 1 || to.len / 2 / bands / height < width) {
            PyErr_SetString(PyExc_ValueError, "samples must be uint16 or float32 [H, W, C], and the rest must fit them");
        } else {
            Samples samples = {from.buf, from.shape[0], from.shape[1], bands, from.strides[0], *format == 'f'};
            PyThreadState *thread = PyEval_SaveThread();
            bool done = levels(samples, line.buf, (float *)line.buf + bands, to.buf, height, width);
            PyEval_RestoreThread(thread);
            if (!done)
                PyErr_NoMemory();
        }
        PyBuffer_Release(&from);
    }
    PyBuffer_Release(&line);
    PyBuffer_Release(&to);
    return PyErr_Occurred() ? NULL : Py_BuildValue("");
}

static PyMethodDef with_fma[] = {
    {"levels", py_levels, METH_VARARGS,
     "levels(source, line, target, height, width): fill the float16 target with (source - low) * gain, clipped to 0 "
     "to 255 and resized. `line` is float32: each band's low, and then each one's gain."},
    {NULL},
};

static PyMethodDef with_avx2[] = {
    {"resize", py_resize, METH_VARARGS, "resize(source, target): fill the target with the source, resized."},
    {"mirror", py_mirror, METH_VARARGS, "mirror(source, target): fill the target with the source, left to right."},
    {"warp", py_warp, METH_VARARGS, "warp(source, target, matrix, fill): as Pillow's bicubic affine transform."},
    {NULL},
};
#endif

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_methods = portable};

/* Python 3.8's macro does not make the function visible. */
__attribute__((visibility("default"))) PyMODINIT_FUNC PyInit__kernels(void) {
    PyObject *module = PyModule_Create(&definition);
#ifdef __x86_64__
    if (module && __builtin_cpu_supports("avx2") && PyModule_AddFunctions(module, with_avx2))
        Py_CLEAR(module);
    if (module && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
        PyModule_AddFunctions(module, with_fma))
        Py_CLEAR(module);
#endif
    return module;
}
