/* The Python module: checks the arguments, and lets go of the GIL during the work.
 * It links against neither torch nor OpenMP, so that one build serves every torch. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "tasks.h"

#include "processor.h"

/* TARGET_SLOTS in operators.py. */
enum { MAX_PASSES = 4 };

/* Only AMD's processors are known to form more products a cycle from bfloat16 than from float32. */
static bool has_quick_bfloat16(void) {
#if HAS_BFLOAT16
    return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16");
#else
    return false;
#endif
}

/* ---- Converters for "O&". Each reads one tuple. */

static int refuse(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return 0;
}

static int to_team(PyObject *tuple, Team *team) {
    const char *instruction_set;
    unsigned long long parallel;
    if (!PyArg_ParseTuple(tuple, "snK", &instruction_set, &team->threads, &parallel)) return 0;
    team->parallel = (ParallelRegion)(uintptr_t)parallel;
    if (!parallel) team->threads = 1;
    team->kernels = find_kernels(instruction_set);
    return (team->kernels && team->threads > 0) || refuse("This processor cannot run the kernels.");
}

static int to_sizes(PyObject *tuple, Problem *p) {
    if (!PyArg_ParseTuple(tuple, "nnnnn", &p->batch, &p->children, &p->parents, &p->out_dim,
                          &p->in_dim))
        return 0;
    return (p->batch > 0 && p->children > 0 && p->parents > 0 && p->out_dim > 0 && p->in_dim > 0) ||
           refuse("The sweep's sizes must be positive.");
}

static int to_curve(PyObject *tuple, Curve *curve) {
    int shape;
    if (!PyArg_ParseTuple(tuple, "if", &shape, &curve->knee)) return 0;
    curve->shape = (Shape)shape;
    return (shape >= RATIONAL && shape <= LINEAR) || refuse("The kernels have no such curve.");
}

static int to_routing(PyObject *tuple, Routing *r) {
    int has_guide;
    if (!PyArg_ParseTuple(tuple, "nfO&O&pn", &r->passes, &r->first_coupling, to_curve, &r->squash,
                          to_curve, &r->guide, &has_guide, &r->max_floats))
        return 0;
    r->has_guide = has_guide;
    return r->passes > 0 || refuse("A routing needs a pass.");
}

static int to_windows(PyObject *tuple, Windows *w) {
    unsigned long long address;
    if (!PyArg_ParseTuple(tuple, "nnnK", &w->positions, &w->taps, &w->cells, &address)) return 0;
    w->cell_under = (const int64_t *)(uintptr_t)address;
    bool valid = w->positions > 0 && w->taps > 0 && w->cells > 0;
    if (!address) valid = w->positions == 1 && w->taps == 1 && w->cells == 1;
    else FOR(n, w->positions * w->taps)
        valid = valid && w->cell_under[n] >= 0 && w->cell_under[n] < w->cells;
    return valid || refuse("The windows do not lie on the grid.");
}

/* A contiguous float32 tensor. Not a Python buffer, since exporting one pins a tensor's size. */
typedef struct {
    unsigned long long address;
    Py_ssize_t count;
} Array;

#define FIELDS(array) &array.address, &array.count

/* ---- Checking. Counts are doubles, so that a product of absurd sizes cannot wrap round. */

static float *checked(Array array, double count, bool *valid) {
    *valid = *valid && array.count == count;
    return array.count ? (float *)(uintptr_t)array.address : NULL;
}

static float *optional(Array array, double count, bool *valid) {
    return array.count ? checked(array, count, valid) : NULL;
}

static double n_parents(const Problem *p) { return (double)p->batch * p->parents; }
static double n_sums(const Problem *p) { return n_parents(p) * p->out_dim; }
static double n_rows(const Problem *p) { return (double)p->parents * p->out_dim; }
static double n_weight(const Problem *p) { return n_rows(p) * p->children * p->in_dim; }

static double n_poses(const Problem *p, const Windows *w) {
    return (double)(p->batch / w->positions) * (p->children / w->taps) * w->cells * p->in_dim;
}

static const Windows DENSE = {1, 1, 1, NULL};

/* What every call on a Problem starts with. */
typedef struct {
    Team team;
    Problem problem;
    int normaliser, votes_filled;
    Array votes, poses, weight;
} Common;

#define COMMON_FORMAT "O&O&ip(Kn)(Kn)(Kn)"
#define COMMON(c)                                                                                 \
    to_team, &c.team, to_sizes, &c.problem, &c.normaliser, &c.votes_filled, FIELDS(c.votes),      \
        FIELDS(c.poses), FIELDS(c.weight)

static bool fill_problem(Common *c, const Windows *w) {
    Problem *p = &c->problem;
    bool valid = c->normaliser >= SOFTMAX && c->normaliser <= MAX_MIN &&
                 p->batch % w->positions == 0 && p->children % w->taps == 0;
    const bool keeps_votes = !w->cell_under && c->team.kernels->keeps_votes(p);
    p->normaliser = (Normaliser)c->normaliser, p->votes_filled = c->votes_filled;
    p->votes = checked(c->votes, keeps_votes * n_sums(p) * p->children, &valid);
    p->poses = checked(c->poses, n_poses(p, w), &valid);
    p->weight = checked(c->weight, n_weight(p), &valid);
    return valid;
}

/* Return None once `work`, which says whether it had the memory, has run without the GIL. */
#define FINISH(valid, work)                                                                       \
    if (!(valid)) return PyErr_Format(PyExc_ValueError, "The arrays do not match their sizes.");  \
    bool done;                                                                                    \
    Py_BEGIN_ALLOW_THREADS                                                                        \
    done = (work);                                                                                \
    Py_END_ALLOW_THREADS                                                                          \
    return done ? Py_NewRef(Py_None) : PyErr_NoMemory()

/* ---- The functions. */

static PyObject *one_pass(PyObject *args, bool summing) {
    Common c = {0};
    Problem *p = &c.problem;
    Array operand, first, second = {0}, kept[MAX_PASSES];
    if (!PyArg_ParseTuple(args, COMMON_FORMAT "n(Kn)(Kn)(Kn)(Kn)(Kn)(Kn)|(Kn)", COMMON(c),
                          &p->operands, FIELDS(kept[0]), FIELDS(kept[1]), FIELDS(kept[2]),
                          FIELDS(kept[3]), FIELDS(operand), FIELDS(first), FIELDS(second)))
        return NULL;
    bool valid = fill_problem(&c, &DENSE) && (!summing || p->operands <= 2);
    p->operand = checked(operand, p->operands * n_sums(p), &valid);
    float *coefficients[MAX_PASSES];
    if (kept[0].count) {
        p->coefficients = coefficients;
        valid = valid && p->operands >= 2 && p->operands / 2 <= MAX_PASSES;
        for (int pass = 0; valid && pass < p->operands / 2; pass++) {
            valid = kept[pass].address % 64 == 0;
            coefficients[pass] = checked(kept[pass], c.team.kernels->coefficients_size(p), &valid);
        }
    }
    float *out = checked(first, summing ? n_sums(p) : n_poses(p, &DENSE), &valid);
    float *d_weight = checked(second, summing ? 0 : n_weight(p), &valid);
    FINISH(valid, summing ? run_sum_votes(&c.team, p, out)
                          : run_gradients(&c.team, p, out, d_weight));
}

static PyObject *py_sum_votes(PyObject *module, PyObject *args) { return one_pass(args, true); }
static PyObject *py_gradients(PyObject *module, PyObject *args) { return one_pass(args, false); }

static PyObject *route_in(float *workspace, const Common *c, const Routing *r, bool valid) {
    FINISH(valid, route(&c->team, &c->problem, r, workspace));
}

/* `allocate` is called with a number of floats, and returns a tensor that starts on a cache line. */
static PyObject *py_route(PyObject *module, PyObject *args) {
    Common c = {0};
    Problem *p = &c.problem;
    Routing r = {0};
    int rounds_votes;
    PyObject *allocate;
    Array totals, bias, parents, lengths, d_poses = {0}, d_weight = {0};
    if (!PyArg_ParseTuple(args, COMMON_FORMAT "O&O&pO(Kn)(Kn)(Kn)(Kn)|(Kn)(Kn)", COMMON(c),
                          to_routing, &r, to_windows, &r.windows, &rounds_votes, &allocate,
                          FIELDS(totals), FIELDS(bias), FIELDS(parents), FIELDS(lengths),
                          FIELDS(d_poses), FIELDS(d_weight)))
        return NULL;
    bool valid = fill_problem(&c, &r.windows);
    p->rounds_votes = rounds_votes && has_quick_bfloat16();
    r.totals = checked(totals, r.passes * n_sums(p), &valid);
    r.parents = checked(parents, n_sums(p), &valid);
    r.lengths = (d_poses.count ? optional : checked)(lengths, n_parents(p), &valid);
    float *any_bias = optional(bias, n_rows(p), &valid);
    /* With d_poses, the three arrays before it are gradients too. */
    if (d_poses.count) {
        r.d_bias = any_bias, r.d_parents = r.parents, r.d_lengths = r.lengths;
        r.d_poses = checked(d_poses, n_poses(p, &r.windows), &valid);
        r.d_weight = checked(d_weight, n_weight(p), &valid);
    } else {
        r.bias = any_bias;
    }
    const Py_ssize_t needed = valid ? workspace_size(&c.team, p, &r) : 0;
    if (!needed) return route_in(NULL, &c, &r, valid);
    PyObject *tensor = PyObject_CallFunction(allocate, "n", needed);
    PyObject *address = tensor ? PyObject_CallMethod(tensor, "data_ptr", NULL) : NULL;
    float *workspace = address ? PyLong_AsVoidPtr(address) : NULL;
    valid = (uintptr_t)workspace % 64 == 0;
    PyObject *result = PyErr_Occurred() ? NULL : route_in(workspace, &c, &r, valid);
    Py_XDECREF(address);
    Py_XDECREF(tensor);
    return result;
}

static PyObject *py_squash(PyObject *module, PyObject *args) {
    Team team;
    Squashing s;
    Array inputs, poses, lengths, d_inputs;
    if (!PyArg_ParseTuple(args, "O&O&n(Kn)(Kn)(Kn)(Kn)", to_team, &team, to_curve, &s.curve, &s.dim,
                          FIELDS(inputs), FIELDS(poses), FIELDS(lengths), FIELDS(d_inputs)))
        return NULL;
    bool valid = s.dim > 0;
    s.count = valid ? inputs.count / s.dim : 0;
    s.inputs = checked(inputs, s.count * s.dim, &valid);
    /* With d_inputs, the other two arrays are the gradients of the results. */
    s.d_inputs = optional(d_inputs, inputs.count, &valid);
    s.d_poses = s.poses = checked(poses, inputs.count, &valid);
    s.d_lengths = s.lengths = optional(lengths, s.count, &valid);
    FINISH(valid, (run_squash(&team, &s), true));
}

static PyObject *py_supports(PyObject *module, PyObject *args) {
    const char *name;
    return PyArg_ParseTuple(args, "s", &name) ? PyBool_FromLong(find_kernels(name) != NULL) : NULL;
}

static PyObject *py_keeps(PyObject *module, PyObject *args) {
    Team team;
    Problem p = {0};
    if (!PyArg_ParseTuple(args, "O&O&", to_team, &team, to_sizes, &p)) return NULL;
    const Py_ssize_t size = team.kernels->coefficients_size(&p);
    return Py_BuildValue("in", team.kernels->keeps_votes(&p), size);
}

#define METHOD(name) {#name, py_##name, METH_VARARGS, "See tasks.h, and native.py for arguments."}

static PyMethodDef methods[] = {
    METHOD(sum_votes), METHOD(gradients), METHOD(route), METHOD(squash),
    {"keeps", py_keeps, METH_VARARGS, "Return keeps_votes and coefficients_size of sweep.h."},
    {"supports", py_supports, METH_VARARGS, "Say whether this processor has an instruction set."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
