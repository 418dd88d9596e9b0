fn main() {
    println!("cargo::rerun-if-changed=virt.ld");
    println!("cargo::rustc-link-search={}", env!("CARGO_MANIFEST_DIR"));
}
