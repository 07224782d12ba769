//! The package's Python half, and the few calls to the interpreter that PyO3 does not wrap.
#![allow(unsafe_code, reason = "they are calls of the C API")]

use pyo3::exceptions::PyImportError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyString, PyTuple, PyType};

/// Kept from the start, since nothing can be imported while the interpreter shuts down.
static PACKAGE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();

/// `at_exit` runs when the interpreter is gone, so after every `atexit` handler and `__del__`.
pub(super) fn install(py: Python<'_>, at_exit: extern "C" fn()) -> PyResult<()> {
    PACKAGE.get_or_try_init(py, || py.import("oxeye").map(Bound::unbind))?;
    // SAFETY: The thread is attached, and the function uses no Python.
    match unsafe { ffi::Py_AtExit(Some(at_exit)) } {
        0 => Ok(()),
        _ => Err(PyImportError::new_err("the interpreter has no room for another exit function")),
    }
}

/// What `oxeye.<path>` names.
pub(crate) fn find(py: Python<'_>, path: &str) -> PyResult<Py<PyAny>> {
    let package = PACKAGE.get(py).expect("the import sets it").bind(py).clone().into_any();
    path.split('.').try_fold(package, |parent, name| parent.getattr(name)).map(Bound::unbind)
}

/// Like [`find`], but it looks only once.
macro_rules! package {
    ($py:expr, $path:expr) => {{
        static FOUND: pyo3::sync::PyOnceLock<Py<PyAny>> = pyo3::sync::PyOnceLock::new();
        FOUND.get_or_try_init($py, || $crate::bridge::interpreter::find($py, $path))?.bind($py)
    }};
}
pub(crate) use package;

/// Calls Python code that may run for a while.
///
/// Before 3.14, an interpreter that exits ends its daemon threads by unwinding them, and that aborts
/// the process when it reaches Rust. Here such a thread stops for good instead, as it does in 3.14.
pub(crate) fn call<'py>(
    function: &Bound<'py, PyAny>,
    arguments: impl IntoPyObject<'py, Target = PyTuple, Output = Bound<'py, PyTuple>>,
) -> PyResult<Bound<'py, PyAny>> {
    unsafe extern "C-unwind" {
        #[link_name = "PyObject_CallObject"]
        fn call_object(f: *mut ffi::PyObject, arguments: *mut ffi::PyObject) -> *mut ffi::PyObject;
    }
    struct StopThread;
    impl Drop for StopThread {
        fn drop(&mut self) {
            loop {
                std::thread::park();
            }
        }
    }
    let arguments = arguments.into_pyobject(function.py()).map_err(Into::into)?;
    let on_unwind = StopThread;
    // SAFETY: The thread is attached, and both objects are alive.
    let result = unsafe { call_object(function.as_ptr(), arguments.as_ptr()) };
    std::mem::forget(on_unwind);
    // SAFETY: It is a new reference, or null with an exception set.
    unsafe { Bound::from_owned_ptr_or_err(function.py(), result) }
}

/// Makes an instance of a frozen dataclass with slots, several times as fast as its `__init__`.
pub(crate) fn instance<'py>(
    class: &Bound<'py, PyAny>,
    fields: &[(&Bound<'py, PyString>, Bound<'py, PyAny>)],
) -> PyResult<Bound<'py, PyAny>> {
    let (py, class) = (class.py(), class.cast::<PyType>()?.as_type_ptr());
    // SAFETY: This is all that `object.__new__` does for a class with slots.
    let object = unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyType_GenericAlloc(class, 0)) }?;
    for (name, value) in fields {
        // SAFETY: This is `object.__setattr__`, on three live objects.
        if unsafe { ffi::PyObject_GenericSetAttr(object.as_ptr(), name.as_ptr(), value.as_ptr()) }
            != 0
        {
            return Err(PyErr::fetch(py));
        }
    }
    Ok(object)
}
