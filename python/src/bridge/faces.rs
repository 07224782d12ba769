//! Gives a class its two faces.

/// Declares the blocking and the asyncio subclass of `$base`, which wraps an `Owned` and has the
/// methods. They add only the protocols whose names differ: `with`, which calls the given method of
/// the `Owned`, and `for`, which calls that of the base.
macro_rules! faces {
    (
        $(#[$doc:meta])*
        $base:ident => $blocking:ident, $async:ident $([$flag:ident])?
        $(, with: $leave:ident)? $(, for: $next:ident)?
    ) => {
        $(#[$doc])*
        #[pyclass(frozen, extends = $base, module = "oxeye" $(, $flag)?)]
        pub(crate) struct $blocking;

        $(#[$doc])*
        #[pyclass(frozen, extends = $base, module = "oxeye" $(, $flag)?)]
        pub(crate) struct $async;

        #[pymethods]
        impl $blocking {
            $(
                fn __enter__(slf: Bound<'_, Self>) -> Bound<'_, Self> {
                    slf
                }

                #[pyo3(signature = (kind, *_details))]
                fn __exit__<'py>(
                    slf: &Bound<'py, Self>,
                    kind: &Bound<'py, PyAny>,
                    _details: &Bound<'py, PyAny>,
                ) -> $crate::bridge::Outcome<'py> {
                    slf.as_super().get().0.$leave(slf.py(), kind)
                }
            )?
            $(
                fn __iter__(slf: Bound<'_, Self>) -> Bound<'_, Self> {
                    slf
                }

                fn __next__<'py>(slf: &Bound<'py, Self>) -> $crate::bridge::Outcome<'py> {
                    slf.as_super().get().$next(slf.py())
                }
            )?
        }

        #[pymethods]
        impl $async {
            $(
                fn __aenter__<'py>(slf: &Bound<'py, Self>) -> $crate::bridge::Outcome<'py> {
                    slf.as_super().get().0.face().ready(slf.clone().into_any())
                }

                #[pyo3(signature = (kind, *_details))]
                fn __aexit__<'py>(
                    slf: &Bound<'py, Self>,
                    kind: &Bound<'py, PyAny>,
                    _details: &Bound<'py, PyAny>,
                ) -> $crate::bridge::Outcome<'py> {
                    slf.as_super().get().0.$leave(slf.py(), kind)
                }
            )?
            $(
                fn __aiter__(slf: Bound<'_, Self>) -> Bound<'_, Self> {
                    slf
                }

                fn __anext__<'py>(slf: &Bound<'py, Self>) -> $crate::bridge::Outcome<'py> {
                    slf.as_super().get().$next(slf.py())
                }
            )?
        }

        impl $crate::convert::ToPython for $base {
            fn to_python(self, py: Python<'_>) -> $crate::bridge::Outcome<'_> {
                let (is_async, base) = (self.0.face().is_async(), PyClassInitializer::from(self));
                match is_async {
                    true => Bound::new(py, base.add_subclass($async)).map(Bound::into_any),
                    false => Bound::new(py, base.add_subclass($blocking)).map(Bound::into_any),
                }
            }
        }
    };
}
pub(crate) use faces;
