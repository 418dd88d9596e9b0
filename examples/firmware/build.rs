fn main() {
    println!("cargo::rerun-if-changed=virt.ld");
    println!("cargo::rustc-link-arg=-T{}/virt.ld", env!("CARGO_MANIFEST_DIR"));
    println!("cargo::rustc-link-arg=-Tdefmt.x");
    println!("cargo::rustc-env=DEFMT_LOG=info");
}
