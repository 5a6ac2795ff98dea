! accel for Fortran. The functions are those of <accel/accel.h>, which describes them, and most
! return a status. An array `a(features, batch)` is the tensor [batch, features] to the model.
module accel
  use, intrinsic :: iso_c_binding
  use, intrinsic :: iso_fortran_env, only: error_unit
  implicit none
  private

  public :: accel_check, accel_last_error
  public :: accel_trainer_create, accel_trainer_destroy
  public :: accel_trainer_data_size, accel_trainer_data_rank, accel_trainer_steps
  public :: accel_trainer_train, accel_trainer_evaluate, accel_trainer_predict
  public :: accel_trainer_forward, accel_trainer_backward
  public :: accel_trainer_save_model, accel_trainer_load_model
  public :: accel_save_state, accel_load_state, accel_resume, accel_register_for_checkpointing
  public :: accel_init_trackers, accel_log

  integer, parameter, public :: ACCEL_OK = 0, ACCEL_ERROR = 1, ACCEL_MISMATCH = 2, &
                                ACCEL_DAMAGE = 3, ACCEL_RANK_LOST = 4

  type, bind(c), public :: accel_trainer
    type(c_ptr), private :: handle = c_null_ptr
  end type

  ! In descriptors.cpp.
  interface
    function accel_trainer_train(trainer, input, target, loss, input2, input3, input4) &
        result(status) bind(c, name="accel_fortran_train")
      import
      type(accel_trainer), intent(in) :: trainer
      type(*), intent(in) :: input(..)
      type(*), intent(in) :: target(..)
      real(c_double), intent(out), optional :: loss
      type(*), intent(in), optional :: input2(..), input3(..), input4(..)
      integer(c_int) :: status
    end function

    function accel_trainer_evaluate(trainer, input, target, loss, input2, input3, input4) &
        result(status) bind(c, name="accel_fortran_evaluate")
      import
      type(accel_trainer), intent(in) :: trainer
      type(*), intent(in) :: input(..)
      type(*), intent(in) :: target(..)
      real(c_double), intent(out), optional :: loss
      type(*), intent(in), optional :: input2(..), input3(..), input4(..)
      integer(c_int) :: status
    end function

    function accel_trainer_predict(trainer, input, output, input2, input3, input4) &
        result(status) bind(c, name="accel_fortran_predict")
      import
      type(accel_trainer), intent(in) :: trainer
      type(*), intent(in) :: input(..)
      type(*), intent(inout) :: output(..)
      type(*), intent(in), optional :: input2(..), input3(..), input4(..)
      integer(c_int) :: status
    end function

    function accel_trainer_forward(trainer, input, output, input2, input3, input4) &
        result(status) bind(c, name="accel_fortran_forward")
      import
      type(accel_trainer), intent(in) :: trainer
      type(*), intent(in) :: input(..)
      type(*), intent(inout) :: output(..)
      type(*), intent(in), optional :: input2(..), input3(..), input4(..)
      integer(c_int) :: status
    end function

    function accel_trainer_backward(trainer, gradient) &
        result(status) bind(c, name="accel_fortran_backward")
      import
      type(accel_trainer), intent(in) :: trainer
      type(*), intent(in) :: gradient(..)
      integer(c_int) :: status
    end function

    ! The variable needs the attribute `target`, since a load writes to it later.
    function accel_register_for_checkpointing(array) &
        result(status) bind(c, name="accel_fortran_register")
      import
      type(*), intent(inout), target :: array(..)
      integer(c_int) :: status
    end function
  end interface

  abstract interface
    integer(c_int) function on_trainer(trainer) bind(c)
      import
      type(c_ptr), value :: trainer
    end function

    integer(c_int) function on_trainer_and_text(trainer, text) bind(c)
      import
      type(c_ptr), value :: trainer
      character(kind=c_char), intent(in) :: text(*)
    end function

    integer(c_int) function on_text(text) bind(c)
      import
      character(kind=c_char), intent(in) :: text(*)
    end function
  end interface

  procedure(on_trainer), bind(c, name="accel_trainer_destroy") :: c_destroy
  procedure(on_trainer), bind(c, name="accel_trainer_data_size") :: c_data_size
  procedure(on_trainer), bind(c, name="accel_trainer_data_rank") :: c_data_rank
  procedure(on_trainer_and_text), bind(c, name="accel_trainer_save_model") :: c_save_model
  procedure(on_trainer_and_text), bind(c, name="accel_trainer_load_model") :: c_load_model
  procedure(on_text), bind(c, name="accel_save_state") :: c_save_state
  procedure(on_text), bind(c, name="accel_load_state") :: c_load_state
  procedure(on_text), bind(c, name="accel_init_trackers") :: c_init_trackers

  interface
    type(c_ptr) function c_last_error() bind(c, name="accel_last_error")
      import
    end function

    integer(c_size_t) function c_length(text) bind(c, name="strlen")
      import
      type(c_ptr), value :: text
    end function

    integer(c_int) function c_create(model_file, config, trainer) &
        bind(c, name="accel_trainer_create")
      import
      character(kind=c_char), intent(in) :: model_file(*), config(*)
      type(c_ptr), intent(out) :: trainer
    end function

    integer(c_int) function c_create_on(communicator, model_file, config, trainer) &
        bind(c, name="accel_trainer_create_on")
      import
      integer(c_int), value :: communicator
      character(kind=c_char), intent(in) :: model_file(*), config(*)
      type(c_ptr), intent(out) :: trainer
    end function

    integer(c_int64_t) function c_steps(trainer) bind(c, name="accel_trainer_steps")
      import
      type(c_ptr), value :: trainer
    end function

    integer(c_int) function c_resume(found) bind(c, name="accel_resume")
      import
      integer(c_int), intent(inout) :: found
    end function

    integer(c_int) function c_log(name, number) bind(c, name="accel_log")
      import
      character(kind=c_char), intent(in) :: name(*)
      real(c_double), value :: number
    end function
  end interface

contains

  ! An absent text becomes an empty one.
  function for_c(text)
    character(*), intent(in), optional :: text
    character(:), allocatable :: for_c
    for_c = c_null_char
    if (present(text)) for_c = trim(text)//c_null_char
  end function

  function accel_last_error() result(message)
    character(:), allocatable :: message
    character(kind=c_char), pointer :: letters(:)
    call c_f_pointer(c_last_error(), letters, [c_length(c_last_error())])
    allocate (character(size(letters)) :: message)
    message = transfer(letters, message)
  end function

  ! Prints the message and stops the program, unless the status is ACCEL_OK.
  subroutine accel_check(status)
    integer, intent(in) :: status
    if (status == ACCEL_OK) return
    write (error_unit, "(a)") accel_last_error()
    stop 1, quiet=.true.
  end subroutine

  ! `comm` is the integer of the module mpi, or the type(MPI_Comm) of mpi_f08, which holds only that
  ! integer.
  integer function accel_trainer_create(trainer, model_file, config, comm) result(status)
    type(accel_trainer), intent(out) :: trainer
    character(*), intent(in) :: model_file, config
    type(*), intent(in), optional, target :: comm
    integer(c_int), pointer :: handle
    if (present(comm)) then
      call c_f_pointer(c_loc(comm), handle)
      status = c_create_on(handle, for_c(model_file), for_c(config), trainer%handle)
    else
      status = c_create(for_c(model_file), for_c(config), trainer%handle)
    end if
  end function

  integer function accel_trainer_destroy(trainer) result(status)
    type(accel_trainer), intent(inout) :: trainer
    status = c_destroy(trainer%handle)
    trainer%handle = c_null_ptr
  end function

  integer function accel_trainer_data_size(trainer)
    type(accel_trainer), intent(in) :: trainer
    accel_trainer_data_size = c_data_size(trainer%handle)
  end function

  ! From 0, as MPI's ranks are.
  integer function accel_trainer_data_rank(trainer)
    type(accel_trainer), intent(in) :: trainer
    accel_trainer_data_rank = c_data_rank(trainer%handle)
  end function

  integer(c_int64_t) function accel_trainer_steps(trainer)
    type(accel_trainer), intent(in) :: trainer
    accel_trainer_steps = c_steps(trainer%handle)
  end function

  integer function accel_trainer_save_model(trainer, folder) result(status)
    type(accel_trainer), intent(in) :: trainer
    character(*), intent(in) :: folder
    status = c_save_model(trainer%handle, for_c(folder))
  end function

  integer function accel_trainer_load_model(trainer, path) result(status)
    type(accel_trainer), intent(in) :: trainer
    character(*), intent(in) :: path
    status = c_load_model(trainer%handle, for_c(path))
  end function

  integer function accel_save_state(folder) result(status)
    character(*), intent(in), optional :: folder
    status = c_save_state(for_c(folder))
  end function

  integer function accel_load_state(folder) result(status)
    character(*), intent(in), optional :: folder
    status = c_load_state(for_c(folder))
  end function

  integer function accel_resume(found) result(status)
    logical, intent(out), optional :: found
    integer(c_int) :: has_loaded
    has_loaded = 0
    status = c_resume(has_loaded)
    if (present(found)) found = has_loaded /= 0
  end function

  integer function accel_init_trackers(project_name) result(status)
    character(*), intent(in) :: project_name
    status = c_init_trackers(for_c(project_name))
  end function

  integer function accel_log(name, number) result(status)
    character(*), intent(in) :: name
    real(c_double), intent(in) :: number
    status = c_log(for_c(name), number)
  end function

end module
