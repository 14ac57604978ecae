//! Structs that later releases add fields to, and that sandfleet's own crates must fill in whole.

/// Stands for `T` in a struct literal or pattern that names every field, which `#[non_exhaustive]` forbids
/// outside this crate: `Fields::<Deletion> { id, uid }.into()`. A new field then cannot be forgotten.
pub type Fields<T> = <T as Growing>::Fields;

#[doc(hidden)]
pub trait Growing {
    type Fields;
}

/// Makes a struct `#[non_exhaustive]`, and gives it [`Fields`].
macro_rules! growing {
    ($(#[$($meta:tt)*])* pub struct $name:ident { $($body:tt)* }) => {
        $(#[$($meta)*])*
        #[non_exhaustive]
        pub struct $name { $($body)* }

        $crate::growing::growing!(@fields $name $($body)*);
    };
    (@fields $name:ident $($(#[$meta:meta])* pub $field:ident: $type:ty,)*) => {
        const _: () = {
            #[allow(clippy::exhaustive_structs)]
            pub struct Fields { $(pub $field: $type,)* }

            #[doc(hidden)]
            impl $crate::growing::Growing for $name {
                type Fields = Fields;
            }

            #[doc(hidden)]
            impl From<Fields> for $name {
                #[inline]
                fn from(fields: Fields) -> Self {
                    Self { $($field: fields.$field,)* }
                }
            }

            #[doc(hidden)]
            impl From<$name> for Fields {
                #[inline]
                fn from(whole: $name) -> Self {
                    Self { $($field: whole.$field,)* }
                }
            }
        };
    };
}
pub(crate) use growing;
