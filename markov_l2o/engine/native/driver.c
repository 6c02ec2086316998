/* Moves runs through a compiled `begin` and `step`. It is the same for every program; runner.py fills in the job. */

/* Some bytes of a run's memory, and their address outside it: address + run * run_stride + steps * step_stride. */
typedef struct { int64_t address, run_stride, step_stride, offset, bytes, item_bytes; } link;

typedef struct { int64_t turn, number, is_busy; } run;

typedef struct {
    int64_t begin, step, constants, work_bytes, state_bytes, together;
    int64_t status, steps, fault; /* Offsets in a state. */
    int64_t inputs, noise, curves, results; /* Lists of links, each ended by one of negative length. */
    int64_t memory, capacity; /* Room for so many runs. */
    int64_t next, end; /* The runs that have not begun. */
    int64_t pause, budget; /* A run waits after `pause` steps. One call takes about `budget` steps in all. */
    int64_t first_fault, faulty_run;
} job;

enum { HEADER_BYTES = 64, MOST_TOGETHER = 16, RUNNING = 0, DIVERGED = 3 };

static char *state(const job *j, run *r, int64_t turn) { return (char *)r + HEADER_BYTES + turn * j->state_bytes; }

static int64_t *field(const job *j, run *r, int64_t offset) { return (int64_t *)(state(j, r, r->turn) + offset); }

static void copy(int64_t links, char *memory, int64_t number, int64_t steps, int outwards) {
    for (const link *l = (const link *)links; l->bytes >= 0; l++) {
        char *inside = memory + l->offset, *outside = (char *)(l->address + number * l->run_stride + steps * l->step_stride);
        __builtin_memcpy(outwards ? outside : inside, outwards ? inside : outside, l->bytes);
    }
}

/* Takes stock after a start or a step, and tells whether the run goes on. After a fault it keeps its last state. */
static int goes_on(job *j, run *r, int64_t fault) {
    if (fault) {
        *field(j, r, j->status) = DIVERGED;
        if (!j->first_fault || r->number < j->faulty_run) j->first_fault = fault, j->faulty_run = r->number;
    }
    copy(j->curves, state(j, r, r->turn), r->number, *field(j, r, j->steps), 1);
    r->is_busy = *field(j, r, j->status) == RUNNING;
    if (!r->is_busy) copy(j->results, state(j, r, r->turn), r->number, 0, 1);
    return r->is_busy;
}

/* Begins waiting runs in this memory until one needs a step. */
static int refill(job *j, run *r) {
    for (; j->next < j->end && j->budget > 0; j->budget--) {
        r->number = j->next++;
        copy(j->inputs, (char *)r, r->number, 0, 0);
        ((void (*)(int64_t, run *))j->begin)(j->constants, r);
        if (goes_on(j, r, *field(j, r, j->fault))) return 1;
    }
    return 0;
}

/* Returns 0 when every run has ended or is waiting, and 1 when the budget ran out first. */
EXPORT int drive(job *j, int64_t budget) {
    run *active[MOST_TOGETHER];
    int64_t count = 0, looked_at = 0;
    for (j->budget = budget; j->budget > 0; j->budget -= count) {
        while (count < j->together && looked_at < j->capacity) {
            run *r = (run *)(j->memory + looked_at++ * j->work_bytes);
            if (r->is_busy ? *field(j, r, j->steps) < j->pause : refill(j, r)) active[count++] = r;
        }
        if (!count) return j->next < j->end;
        for (int64_t i = 0; i < count; i++)
            copy(j->noise, (char *)active[i], active[i]->number, *field(j, active[i], j->steps), 0);
        ((void (*)(int64_t, run **, int64_t))j->step)(j->constants, active, count);
        for (int64_t i = count - 1; i >= 0; i--) {
            run *r = active[i];
            const int64_t fault = *(int64_t *)(state(j, r, !r->turn) + j->fault);
            if (!fault) r->turn = !r->turn;
            if (goes_on(j, r, fault) ? *field(j, r, j->steps) >= j->pause : !refill(j, r)) active[i] = active[--count];
        }
    }
    return 1;
}

/* The same for runs abreast, which begin together and have no noise and no curves. `is_busy` has a bit for each. */
enum { ABREAST = 8 };

static void copy_lane(int64_t links, char *memory, int64_t lane, int64_t number, int outwards) {
    for (const link *l = (const link *)links; l->bytes >= 0; l++) {
        char *inside = memory + l->offset + lane * l->item_bytes, *outside = (char *)(l->address + number * l->run_stride);
#define ITEMS(size) for (int64_t i = 0; i < l->bytes; i += size) \
    __builtin_memcpy(outwards ? outside + i : inside + i * ABREAST, outwards ? inside + i * ABREAST : outside + i, size)
        if (l->item_bytes == 8) ITEMS(8); else if (l->item_bytes == 4) ITEMS(4); else ITEMS(1);
    }
}

/* Hands over the runs that have just ended. One with a fault keeps the state of the turn `before`. */
static void take_stock(job *j, run *r, int64_t before) {
    for (int64_t lane = 0; lane < ABREAST; lane++) {
        const int64_t fault = field(j, r, j->fault)[lane], number = r->number + lane;
        if (!(r->is_busy >> lane & 1) || !(fault || field(j, r, j->status)[lane] != RUNNING)) continue;
        char *last = state(j, r, fault ? before : r->turn);
        if (fault) {
            ((int64_t *)(last + j->status))[lane] = DIVERGED;
            if (!j->first_fault || number < j->faulty_run) j->first_fault = fault, j->faulty_run = number;
        }
        copy_lane(j->results, last, lane, number, 1);
        r->is_busy &= ~(1 << lane);
    }
}

EXPORT int drive_abreast(job *j, int64_t budget) {
    run *r = (run *)j->memory;
    for (; budget > 0; budget -= ABREAST) {
        const int64_t before = r->turn, count = j->end - j->next < ABREAST ? j->end - j->next : ABREAST;
        if (r->is_busy) {
            ((void (*)(int64_t, run **, int64_t))j->step)(j->constants, &r, 1);
            r->turn = !before;
        } else if (count) {
            r->number = j->next, r->is_busy = (1 << count) - 1, j->next += count;
            for (int64_t lane = 0; lane < ABREAST; lane++) copy_lane(j->inputs, (char *)r, lane, r->number + lane % count, 0);
            ((void (*)(int64_t, run *))j->begin)(j->constants, r);
        } else return 0;
        take_stock(j, r, before);
    }
    return 1;
}
