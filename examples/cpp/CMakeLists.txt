# cmake -S examples/cpp -B build/example -DCMAKE_PREFIX_PATH=<where Expertway is installed>
# cmake --build build/example && mpirun -n 4 build/example/round_trip
cmake_minimum_required(VERSION 3.25)
project(expertway_example LANGUAGES CXX)

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED)
find_package(expertway 0.1 REQUIRED)

add_executable(round_trip round_trip.cpp)
target_link_libraries(round_trip PRIVATE expertway::expertway MPI::MPI_CXX)
