//! Makes the Rust examples in the README and the manual documentation tests.

macro_rules! pages {
    ($($name:ident $path:literal)*) => {$(
        #[cfg(doctest)]
        #[doc = include_str!(concat!("../../../", $path))]
        mod $name {}
    )*};
}

pages! {
    readme "README.md"
    getting_started "docs/getting-started.md"
    client "docs/client.md"
    subscriptions "docs/subscriptions.md"
    recipes "docs/recipes.md"
    server "docs/server.md"
    cluster "docs/cluster.md"
    testing "docs/testing.md"
}
