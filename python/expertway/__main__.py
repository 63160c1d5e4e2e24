"""`python -m expertway` says what was built, since pip hides the build's own report."""

import expertway


def main() -> None:
    print(f"expertway {expertway.__version__}")
    print("CPU path: built")
    if expertway.built_with_cuda():
        print("CUDA kernels: built")
    else:
        print("CUDA kernels: not built (they need the CUDA toolkit, 12.5 or newer, at install time)")
    if expertway.built_with_network():
        print("Network transport: built")
    else:
        print("Network transport: not built (it needs the headers of libfabric and hwloc at install time)")


if __name__ == "__main__":
    main()
