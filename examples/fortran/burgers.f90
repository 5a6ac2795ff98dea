! Solves the viscous Burgers equation on a ring, of which each rank holds a part. While it runs, it
! trains a surrogate that makes 8 of the solver's steps at once. Then it uses the surrogate.
!
!     python make_model.py
!     accel launch --num_processes 2 ./burgers
program burgers
  use, intrinsic :: iso_fortran_env, only: real64
  use accel
  use mpi_f08
  implicit none

  ! A leap is 8 steps, so a cell's next value depends on 8 cells to each side.
  integer, parameter :: cells = 128, leap = 8, runs = 200, leaps_per_run = 10, unseen_runs = 10
  real(real64), parameter :: pi = acos(-1.0_real64), courant = 0.2_real64, viscosity = 0.1_real64
  ! The model predicts a leap's change, times this factor.
  real(real64), parameter :: gain = 10
  character(*), parameter :: config = &
                             "loss: mse"//new_line("a")// &
                             "optimizer: {type: adamw, lr: 0.01}"//new_line("a")// &
                             "schedule: {type: cosine, total_steps: 2000, warmup_steps: 50}"

  type(accel_trainer) :: trainer
  real(real64), allocatable :: u(:), patches(:, :), change(:, :)
  integer :: rank, ranks, first, own, run, step

  call MPI_Init()
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks)
  first = rank*cells/ranks
  own = (rank + 1)*cells/ranks - first
  if (own < leap) error stop "each rank needs 8 cells, so use 16 ranks or fewer"
  allocate (u(1 - leap:own + leap), patches(-leap:leap, own), change(1, own))

  call accel_check(accel_trainer_create(trainer, "surrogate.pt2", config, MPI_COMM_WORLD))
  if (accel_trainer_data_size(trainer) /= ranks) error stop "each rank has its own cells to train on"

  call report("error before training", unseen_error(use_surrogate=.true.))
  do run = 1, runs
    call start(run)
    do step = 1, leaps_per_run
      call leap_by_solver()
      call accel_check(accel_trainer_train(trainer, patches, change))
    end do
  end do
  call report("error after training", unseen_error(use_surrogate=.true.))
  call report("error of a state that stands still", unseen_error(use_surrogate=.false.))

  call accel_check(accel_trainer_save_model(trainer, "surrogate"))
  call accel_check(accel_trainer_destroy(trainer))
  call MPI_Finalize()

contains

  ! Three waves, whose heights and phases depend on the run.
  subroutine start(number)
    integer, intent(in) :: number
    integer :: cell, wave
    u = 0
    do cell = 1, own
      do wave = 1, 3
        u(cell) = u(cell) + 0.35_real64*sin(1.7_real64*number*wave + wave) &
                  *sin(2*pi*wave*(first + cell)/cells + 2.3_real64*number*wave**2)
      end do
    end do
  end subroutine

  ! Gets the neighbours' cells, and cuts out the surroundings of each of this rank's.
  subroutine cut_patches()
    integer :: cell, left, right
    left = modulo(rank - 1, ranks)
    right = modulo(rank + 1, ranks)
    call MPI_Sendrecv(u(1), leap, MPI_REAL8, left, 0, u(own + 1), leap, MPI_REAL8, right, 0, &
                      MPI_COMM_WORLD, MPI_STATUS_IGNORE)
    call MPI_Sendrecv(u(own - leap + 1), leap, MPI_REAL8, right, 0, u(1 - leap), leap, MPI_REAL8, &
                      left, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE)
    do cell = 1, own
      patches(:, cell) = u(cell - leap:cell + leap)
    end do
  end subroutine

  ! Central differences. Each step uses up one of the neighbours' cells on each side.
  subroutine leap_by_solver()
    integer :: low, high
    call cut_patches()
    do low = 2 - leap, 1
      high = own + 1 - low
      u(low:high) = u(low:high) - courant*(u(low + 1:high + 1)**2 - u(low - 1:high - 1)**2)/4 &
                    + viscosity*(u(low + 1:high + 1) - 2*u(low:high) + u(low - 1:high - 1))
    end do
    change(1, :) = gain*(u(1:own) - patches(0, :))
  end subroutine

  subroutine leap_by_surrogate()
    call cut_patches()
    call accel_check(accel_trainer_predict(trainer, patches, change))
    u(1:own) = u(1:own) + change(1, :)/gain
  end subroutine

  ! The root mean square distance from the solver's result, after whole runs that were not trained on.
  real(real64) function unseen_error(use_surrogate) result(error)
    logical, intent(in) :: use_surrogate
    real(real64) :: exact(own)
    integer :: number, done
    error = 0
    do number = runs + 1, runs + unseen_runs
      call start(number)
      do done = 1, leaps_per_run
        call leap_by_solver()
      end do
      exact = u(1:own)
      call start(number)
      do done = 1, merge(leaps_per_run, 0, use_surrogate)
        call leap_by_surrogate()
      end do
      error = error + sum((u(1:own) - exact)**2)
    end do
    call MPI_Allreduce(MPI_IN_PLACE, error, 1, MPI_REAL8, MPI_SUM, MPI_COMM_WORLD)
    error = sqrt(error/(cells*unseen_runs))
  end function

  subroutine report(label, error)
    character(*), intent(in) :: label
    real(real64), intent(in) :: error
    if (rank == 0) print "(a, ': ', f7.5)", label, error
  end subroutine

end program
