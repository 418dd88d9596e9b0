//! Names the CPUs on which the mlx5 provider has barriers of its own. Elsewhere, mlx5 devices get
//! the plain libibverbs provider.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(mlx5)");
    if let Ok("x86_64" | "aarch64" | "riscv64") = std::env::var("CARGO_CFG_TARGET_ARCH").as_deref()
    {
        println!("cargo::rustc-cfg=mlx5");
    }
}
