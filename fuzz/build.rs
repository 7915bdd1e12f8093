fn main() {
    // Brings in each parser's `laws`, for lints as well.
    println!("cargo::rustc-cfg=fuzzing");
}
