fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg=-Tvirt.ld");
    println!("cargo::rustc-link-arg=-Tdefmt.x");
    println!("cargo::rustc-env=DEFMT_LOG=info");
}
