#include <accel/mpi.hpp>

#include "support/training.hpp"

namespace accel::tests {
namespace {

// One test, since a process can initialise MPI only once.
TEST(Borrow, TrainsOnALentCommunicatorAndLeavesMpiToItsOwner) {
  MPI_Init(nullptr, nullptr);
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
  const int members = (ranks + 1 - (rank % 2)) / 2;

  // A message of the host program's that is under way must not meet accel's.
  int received = -1;
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Irecv(&received, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, half, &request);
  {
    const Accelerator accelerator(borrow(half), {.gradient_accumulation_steps = 2});
    EXPECT_EQ(accelerator.num_processes(), members);
    EXPECT_EQ(accelerator.process_index(), rank / 2);
    EXPECT_TRUE(trains_like_one_process({}));
  }
  MPI_Send(&rank, 1, MPI_INT, rank / 2, 0, half);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  EXPECT_EQ(received, rank);

  EXPECT_EQ(Accelerator().num_processes(), ranks) << "without a loan, it takes the host's world";
  EXPECT_TRUE(refuses([] { Accelerator{borrow(MPI_COMM_NULL)}; }, {"MPI_COMM_NULL"}));
  EXPECT_EQ(MPI_Comm_free(&half), MPI_SUCCESS);
  EXPECT_EQ(MPI_Finalize(), MPI_SUCCESS);
}

}  // namespace
}  // namespace accel::tests
