/* The Python module: checks the arrays against the sizes, and runs tasks on torch's threads. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "problem.h"

#include "../../csrc/processor.h"

/* Entries of votes that are worth waking the other threads for. */
static const double WORK_FOR_A_TEAM = 1 << 17;

typedef struct {
    void (*task)(void *, ptrdiff_t, ptrdiff_t);
    void *work;
    ptrdiff_t count;
    atomic_ptrdiff_t next_task, next_worker;
} Queue;

static void take_tasks(void *shared) {
    Queue *queue = shared;
#if defined(__x86_64__)
    /* Sharp couplings times small squares are subnormal, which many processors are slow at. */
    const unsigned before = _mm_getcsr(), flush_to_zero = 0x8040;
    _mm_setcsr(before | flush_to_zero);
#endif
    const ptrdiff_t worker = atomic_fetch_add(&queue->next_worker, 1);
    for (ptrdiff_t n; (n = atomic_fetch_add(&queue->next_task, 1)) < queue->count;)
        queue->task(queue->work, n, worker);
#if defined(__x86_64__)
    _mm_setcsr(before);
#endif
}

void run_tasks(const Problem *p, void (*task)(void *, ptrdiff_t, ptrdiff_t), void *work,
               ptrdiff_t count) {
    Queue queue = {task, work, count, 0, 0};
    /* Always the whole team: OpenMP would end the spare threads of a smaller one. */
    if (p->threads > 1 && count > 1) p->parallel(take_tasks, &queue, (unsigned)p->threads, 0);
    else take_tasks(&queue);
}

/* Names to (address, bytes). Not Python buffers, since exporting one pins a tensor's size. */
typedef struct {
    PyObject *by_name;
    bool valid;
} Arrays;

/* Counts are doubles, so that a product of absurd sizes cannot wrap round to the right one. */
static void *take(Arrays *arrays, const char *name, double floats, bool is_needed) {
    PyObject *entry = PyDict_GetItemString(arrays->by_name, name);
    unsigned long long address = 0;
    Py_ssize_t bytes = 0;
    if (entry && !PyArg_ParseTuple(entry, "Kn", &address, &bytes)) PyErr_Clear();
    if ((entry || is_needed) && bytes != floats * sizeof(float)) arrays->valid = false;
    return (void *)(uintptr_t)address;
}

/* The kernels read these as whole vectors. */
static float *take_aligned(Arrays *arrays, const char *name, double floats, bool is_needed) {
    float *found = take(arrays, name, floats, is_needed);
    if ((uintptr_t)found % 64) arrays->valid = false;
    return found;
}

typedef enum { FORWARD, BACKWARD, GRADIENTS } Kernel;

static bool take_arrays(Problem *p, PyObject *by_name, Kernel kernel) {
    Arrays arrays = {by_name, true};
    const double pairs = (double)p->children * p->parents, rows = (double)p->rows;
    const double each = rows * p->parents, wide = each * p->out_dim;
    const double transform = (double)(p->in_dim / p->side) * (p->out_dim / p->side);
#define TAKE(name, floats, is_needed, has_gradient)                                               \
    p->name = take(&arrays, #name, floats, is_needed);                                            \
    if (p->name && has_gradient) p->d_##name = take(&arrays, "d_" #name, floats, true)
    TAKE(poses, (double)p->batch * p->types * p->cells * p->in_dim, true, kernel == GRADIENTS);
    TAKE(weight, pairs * transform, true, kernel == GRADIENTS);
    TAKE(shift, pairs * p->out_dim, false, kernel == GRADIENTS);
    p->windows = take(&arrays, "windows", 2.0 * p->positions * p->taps, p->positions * p->taps > 1);
    for (ptrdiff_t n = 0; arrays.valid && p->windows && n < p->positions * p->taps; n++)
        arrays.valid = 0 <= p->windows[n] && p->windows[n] < p->cells;
    if (kernel == GRADIENTS) {
        for (int n = 0; n < MAX_TERMS; n++) {
            char name[16];
            snprintf(name, sizeof name, "term_%d", n);
            p->term[n] = take_aligned(&arrays, name, (double)term_size(p), n == 0);
        }
        return arrays.valid;
    }
    TAKE(activation, rows * p->children, false, kernel == BACKWARD);
    TAKE(centre, wide, false, kernel == BACKWARD);
    TAKE(precision, wide, false, kernel == BACKWARD);
    TAKE(target, wide, false, kernel == BACKWARD);
    TAKE(bias, each, false, kernel == BACKWARD);
    TAKE(logits, rows * pairs, false, kernel == BACKWARD);
    TAKE(worth, pairs, false, kernel == BACKWARD);
    TAKE(mass, each, true, kernel == BACKWARD);
    TAKE(mean, wide, true, kernel == BACKWARD);
    TAKE(variance, wide, true, kernel == BACKWARD);
    TAKE(total_worth, each, true, kernel == BACKWARD);
    const double couplings = (double)padded_rows(p) * p->children * couplings_per_child(p);
    p->couplings = take_aligned(&arrays, "couplings", couplings, true);
    const double terms = (1.0 + reads_votes(p)) * term_size(p);
    p->terms = take_aligned(&arrays, "terms", terms, kernel == BACKWARD);
    return arrays.valid;
}

static bool has_valid_sizes(const Problem *p) {
    const ptrdiff_t sizes[] = {p->threads, p->batch,   p->positions, p->taps,    p->types,
                               p->cells,   p->parents, p->in_dim,    p->out_dim, p->side};
    for (size_t n = 0; n < sizeof sizes / sizeof *sizes; n++)
        if (sizes[n] < 1 || sizes[n] > INT32_MAX) return false;
    return p->side == 1 || (p->in_dim == p->side * p->side && p->out_dim == p->in_dim);
}

static PyObject *call(PyObject *args, Kernel kernel) {
    Problem p = {0};
    PyObject *by_name;
    const char *instruction_set;
    unsigned long long parallel;
    if (!PyArg_ParseTuple(args, "(snK)(nnnnnnnnn)(fpp)O!", &instruction_set, &p.threads, &parallel,
                          &p.batch, &p.positions, &p.taps, &p.types, &p.cells, &p.parents,
                          &p.in_dim, &p.out_dim, &p.side, &p.prior, &p.leak, &p.across,
                          &PyDict_Type, &by_name))
        return NULL;
    const Kernels *kernels = find_kernels(instruction_set);
    if (!kernels)
        return PyErr_Format(PyExc_ValueError, "This processor cannot run '%s'.", instruction_set);
    const bool valid = has_valid_sizes(&p);
    if (valid) p.rows = p.batch * p.positions, p.children = p.taps * p.types;
    if (!valid || !take_arrays(&p, by_name, kernel))
        return PyErr_Format(PyExc_ValueError, "The sweep's arrays do not match its sizes.");

    p.parallel = (ParallelRegion)(uintptr_t)parallel;
    const double work = (double)padded_rows(&p) * p.children * p.parents * p.out_dim;
    if (!p.parallel || work < WORK_FOR_A_TEAM) p.threads = 1;
    bool (*const run[])(const Problem *) = {kernels->forward, kernels->backward,
                                            kernels->gradients};
    bool had_memory;
    Py_BEGIN_ALLOW_THREADS
    had_memory = run[kernel](&p);
    Py_END_ALLOW_THREADS
    return had_memory ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *forward(PyObject *module, PyObject *args) { return call(args, FORWARD); }
static PyObject *backward(PyObject *module, PyObject *args) { return call(args, BACKWARD); }
static PyObject *gradients(PyObject *module, PyObject *args) { return call(args, GRADIENTS); }

static PyObject *supports(PyObject *module, PyObject *args) {
    const char *name;
    return PyArg_ParseTuple(args, "s", &name) ? PyBool_FromLong(find_kernels(name) != NULL) : NULL;
}

static PyMethodDef methods[] = {
    {"forward", forward, METH_VARARGS, "See operators.py, and native.py for the arguments."},
    {"backward", backward, METH_VARARGS, "See operators.py, and native.py for the arguments."},
    {"gradients", gradients, METH_VARARGS, "See operators.py, and native.py for the arguments."},
    {"supports", supports, METH_VARARGS, "Say whether this processor has an instruction set."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
