/* accel for C99, and for any language that can call C. Link `accel::c`.
 *
 * One thread at a time may make these calls. All ranks must make a call marked "collective", in the
 * same order. No call keeps a pointer to your memory after it returns, unless it says so. */
#ifndef ACCEL_ACCEL_H
#define ACCEL_ACCEL_H

/* NOLINTBEGIN(modernize-*,performance-enum-size): this is C. */
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum accel_status {
  ACCEL_OK = 0,
  ACCEL_ERROR = 1,
  /* The ranks made different calls. All of them get this status, and can go on. */
  ACCEL_MISMATCH = 2,
  /* A file is incomplete or corrupt. */
  ACCEL_DAMAGE = 3,
  /* Another rank has died or left. End the program, and resume it from a checkpoint. */
  ACCEL_RANK_LOST = 4
} accel_status;

/* The message of this thread's last call that failed, or "". It is valid until the next one. */
const char* accel_last_error(void);

typedef enum accel_type {
  ACCEL_NO_TYPE = 0, /* What an array has if you forget its type. It is refused. */
  ACCEL_FLOAT32 = 1,
  ACCEL_FLOAT64 = 2,
  ACCEL_FLOAT16 = 3,
  ACCEL_BFLOAT16 = 4,
  ACCEL_INT64 = 5,
  ACCEL_INT32 = 6,
  ACCEL_INT16 = 7,
  ACCEL_INT8 = 8,
  ACCEL_UINT8 = 9,
  ACCEL_BOOL = 10,
  /* `data` points to a DLPack `DLTensor`, which may be on a GPU. The other fields are not read. */
  ACCEL_DLPACK = 11
} accel_type;

/* An array in your memory. */
typedef struct accel_array {
  void* data; /* The element whose indices are all 0. */
  accel_type type;
  int ndim;
  const int64_t* shape;
  const int64_t* strides; /* In elements, and may be negative. NULL means C's dense order. */
} accel_array;

/* A model with its loss, optimizer and schedule. */
typedef struct accel_trainer accel_trainer;

/* Collective. Loads a model that `torch.export.save` wrote to a .pt2 file, or a TorchScript model
 * from a file of any other name. `config` is YAML text. The first trainer connects the job's ranks.
 * After a failure `*trainer` is NULL. */
accel_status accel_trainer_create(const char* model_file, const char* config,
                                  accel_trainer** trainer);
/* Likewise, on the ranks of your MPI communicator. Pass `MPI_Comm_c2f(communicator)`. Trainers that
 * live at once must share a communicator. */
accel_status accel_trainer_create_on(int communicator, const char* model_file, const char* config,
                                     accel_trainer** trainer);
/* Collective. NULL is allowed. The last trainer finishes saves and logs, and disconnects, so
 * destroy it before `MPI_Finalize`. The trainer is gone whatever the status. */
accel_status accel_trainer_destroy(accel_trainer* trainer);

/* How many different batches the job takes at once, and which of them is this rank's. Ranks that
 * split one model must pass the same batch. -1 for a bad handle. */
int accel_trainer_data_size(const accel_trainer* trainer);
int accel_trainer_data_rank(const accel_trainer* trainer);
/* The number of batches that it has trained on, which a checkpoint restores. -1 for a bad handle.
 */
int64_t accel_trainer_steps(const accel_trainer* trainer);

/* Collective. Runs forward, the loss, backward and the optimizer on this rank's batch. Batches may
 * differ in size. `loss` may be NULL, and gets the mean over the batches of all ranks. */
accel_status accel_trainer_train(accel_trainer* trainer, const accel_array* inputs, int input_count,
                                 const accel_array* target, double* loss);
/* Collective. Computes that loss in evaluation mode, and changes nothing. */
accel_status accel_trainer_evaluate(accel_trainer* trainer, const accel_array* inputs,
                                    int input_count, const accel_array* target, double* loss);
/* Collective. Writes the model's first output, in evaluation mode, into an array of its shape. */
accel_status accel_trainer_predict(accel_trainer* trainer, const accel_array* inputs,
                                   int input_count, const accel_array* output);

/* Collective. These two replace `accel_trainer_train` if you compute the loss. `forward` writes the
 * output in training mode. `backward` takes the gradient of this rank's loss by that output, and
 * steps the optimizer on the mean over the ranks. */
accel_status accel_trainer_forward(accel_trainer* trainer, const accel_array* inputs,
                                   int input_count, const accel_array* output);
accel_status accel_trainer_backward(accel_trainer* trainer, const accel_array* gradient);

/* Collective. Writes the weights into a folder as safetensors, or loads a file or folder of them.
 */
accel_status accel_trainer_save_model(accel_trainer* trainer, const char* folder);
accel_status accel_trainer_load_model(accel_trainer* trainer, const char* path);

/* The calls below concern all trainers, and need one to be alive. */

/* Collective. Saves a checkpoint, or loads one into trainers that were created in the same order.
 * NULL stands for the next, or the last, numbered checkpoint under the launch flag `project_dir`.
 */
accel_status accel_save_state(const char* folder);
accel_status accel_load_state(const char* folder);
/* Collective. Loads the newest intact numbered checkpoint. `found` may be NULL, and gets 0 if there
 * is none. */
accel_status accel_resume(int* found);
/* Adds an array of yours to checkpoints, such as a solver's field. Each rank has its own. Its
 * memory must be valid at every later save and load, until the last trainer is destroyed. */
accel_status accel_register_for_checkpointing(const accel_array* array);

/* Starts the trackers of the launch flag `log_with`. */
accel_status accel_init_trackers(const char* project_name);
/* Logs rank 0's value, at the number of updates so far. */
accel_status accel_log(const char* name, double value);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,performance-enum-size) */

#endif
