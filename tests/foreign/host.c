/* A simulation in C99 that owns MPI and its signals, and trains on its even ranks.
 * Usage: host STEP_TO_DIE_AT, in a folder that holds model.pt. */
#define _POSIX_C_SOURCE 200809L

#include <accel/accel.h>
#include <math.h>
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

enum { ROWS = 6, STEPS = 8, SIGNALS = 32 };

static void require(int holds, const char* problem) {
  if (holds) return;
  fprintf(stderr, "%s\n", problem);
  exit(1);
}

static void check(accel_status status) { require(status == ACCEL_OK, accel_last_error()); }

static void on_signal(int number) { (void)number; }

static void train(MPI_Comm trainers, int step_to_die_at) {
  accel_trainer* trainer = NULL;
  check(accel_trainer_create_on(MPI_Comm_c2f(trainers), "model.pt",
                                "loss: mse\noptimizer: {type: sgd, lr: 0.1, momentum: 0.9}",
                                &trainer));
  const int rank = accel_trainer_data_rank(trainer);
  const int rows = ROWS / accel_trainer_data_size(trainer);
  double total = rank;
  const accel_array own_state = {.data = &total, .type = ACCEL_FLOAT64};
  check(accel_register_for_checkpointing(&own_state));
  check(accel_init_trackers("host"));
  int found = 0;
  check(accel_resume(&found));
  if (rank == 0) printf("rows=%d found=%d\n", rows, found);

  for (int step = (int)accel_trainer_steps(trainer); step < STEPS; ++step) {
    if (step == step_to_die_at && rank == 0) raise(SIGKILL);
    double x[ROWS * 3], y[ROWS * 4], loss = 0;
    for (int index = 0; index < rows * 3; ++index) x[index] = sin(rank * rows * 3 + index + step);
    for (int index = 0; index < rows * 4; ++index) y[index] = cos(rank * rows * 4 + index + step);
    const accel_array input = {x, ACCEL_FLOAT64, 2, (int64_t[]){rows, 3}, NULL};
    const accel_array target = {y, ACCEL_FLOAT64, 2, (int64_t[]){rows, 4}, NULL};
    check(accel_trainer_train(trainer, &input, 1, &target, &loss));
    check(accel_log("loss", loss));
    total += loss;
    if (step % 2 == 1) check(accel_save_state(NULL));
  }
  if (rank == 1) printf("total=%a\n", total);
  check(accel_trainer_save_model(trainer, "trained"));
  check(accel_trainer_destroy(trainer));
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  signal(SIGTERM, on_signal);
  struct sigaction before[SIGNALS] = {0};
  for (int number = 1; number < SIGNALS; ++number) sigaction(number, NULL, &before[number]);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm half;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);

  if (rank % 2 == 0) train(half, atoi(argv[1]));

  for (int number = 1; number < SIGNALS; ++number) {
    struct sigaction now = {0};
    sigaction(number, NULL, &now);
    require(now.sa_handler == before[number].sa_handler, "a signal's handler has changed");
  }
  MPI_Errhandler handler;
  MPI_Comm_get_errhandler(half, &handler);
  require(handler == MPI_ERRORS_ARE_FATAL, "MPI's error handler has changed");
  MPI_Barrier(half);
  MPI_Barrier(MPI_COMM_WORLD);
  return MPI_Finalize();
}
