! Trains as host.c does, on sections of arrays, in a folder that holds model.pt. The first trainer
! knows the loss and has mpi's communicator. The second gets gradients, and has mpi_f08's.
program host
  use, intrinsic :: iso_fortran_env, only: real64
  use accel
  use mpi_f08
  implicit none

  character(100), parameter :: sgd = "optimizer: {type: sgd, lr: 0.1, momentum: 0.9}"
  type(accel_trainer) :: with_loss, with_gradient
  real(real64) :: x(5, 12), y(4, 6), output(4, 6), loss, evaluated
  complex :: unsupported(3, 6)
  logical :: found
  integer :: step, index, first, last

  call MPI_Init()
  call create_with_old_module()
  call accel_check(accel_trainer_create(with_gradient, "model.pt   ", sgd, MPI_COMM_WORLD))
  call accel_check(accel_resume(found))
  if (found) error stop "there is no checkpoint yet"
  first = 6*accel_trainer_data_rank(with_loss)/accel_trainer_data_size(with_loss) + 1
  last = first + 6/accel_trainer_data_size(with_loss) - 1

  do step = 0, 7
    x(5:1:-2, ::2) = reshape([(sin(real(index + step, real64)), index=0, 17)], [3, 6])
    y = reshape([(cos(real(index + step, real64)), index=0, 23)], [4, 6])
    call accel_check(accel_trainer_evaluate(with_loss, x(5:1:-2, ::2), y, evaluated))
    call accel_check(accel_trainer_train(with_loss, x(5:1:-2, 2*first - 1:2*last:2), &
                                         y(:, first:last), loss))
    if (abs(loss - evaluated) > 1e-12_real64) error stop "the losses differ"
    call accel_check(accel_trainer_forward(with_gradient, x(5:1:-2, 2*first - 1:2*last:2), &
                                           output(4:1:-1, first:last)))
    call accel_check(accel_trainer_backward(with_gradient, &
                                            2*(output(4:1:-1, first:last) - y(:, first:last)) &
                                            /size(y(:, first:last))))
  end do
  if (accel_trainer_steps(with_gradient) /= 8) error stop "the steps are miscounted"
  call accel_check(accel_save_state())
  call accel_check(accel_load_state())
  call accel_check(accel_trainer_save_model(with_loss, "with_loss"))
  call accel_check(accel_trainer_save_model(with_gradient, "with_gradient"))

  unsupported = 0
  if (accel_trainer_predict(with_loss, unsupported, output) == ACCEL_ERROR) &
    print "(a)", accel_last_error()
  call accel_check(accel_trainer_destroy(with_gradient))
  call accel_check(accel_trainer_destroy(with_loss))
  call MPI_Finalize()

contains

  subroutine create_with_old_module()
    use mpi, only: world => MPI_COMM_WORLD
    call accel_check(accel_trainer_create(with_loss, "model.pt", &
                                          "loss: mse"//new_line("a")//sgd, world))
  end subroutine

end program
