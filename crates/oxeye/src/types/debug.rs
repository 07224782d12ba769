//! `Debug` for handles, which show a few facts and none of their workings.

/// `impl_debug!(Session, it => id: it.id())` shows as `Session { id: 7, .. }`.
macro_rules! impl_debug {
    ($name:ident $(<$($generic:tt),+>)? $(, $it:ident => $($field:ident: $value:expr),+)?) => {
        impl$(<$($generic),+>)? std::fmt::Debug for $name$(<$($generic),+>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let mut shown = f.debug_struct(stringify!($name));
                $(
                    let $it = self;
                    $(shown.field(stringify!($field), &$value);)+
                )?
                shown.finish_non_exhaustive()
            }
        }
    };
}
pub(crate) use impl_debug;
