fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=expander.proto");
    Ok(prost_build::Config::new()
        .btree_map(["."])
        .compile_fds(protox::compile(["expander.proto"], ["."])?)?)
}
