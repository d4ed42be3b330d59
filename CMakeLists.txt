# Builds the CPU kernels. pip runs this, and installs without them if it fails.
cmake_minimum_required(VERSION 3.18)
project(jaxreplay LANGUAGES CXX)
option(SANITIZE "Build with assertions, and the address and undefined-behaviour sanitizers" OFF)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0], end='')"
  OUTPUT_VARIABLE jaxlib
)

file(GLOB sources jaxreplay/_backend/native/*.cc jaxreplay/_backend/native/*.h)
add_library(kernels MODULE ${sources})
target_include_directories(kernels SYSTEM PRIVATE "${jaxlib}/include")
find_package(Threads REQUIRED)
target_link_libraries(kernels PRIVATE Threads::Threads)
target_compile_features(kernels PRIVATE cxx_std_17)
# Whatever CXXFLAGS asks for, a sum that is reordered or fused would round differently from JAX's.
target_compile_options(kernels PRIVATE -fno-fast-math -ffp-contract=off)
target_link_options(kernels PRIVATE -fno-fast-math)
target_compile_options(kernels PRIVATE -fno-trapping-math -fvisibility=hidden -Wall)
if(SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(kernels PRIVATE ${sanitizers} -UNDEBUG -g)
  target_link_options(kernels PRIVATE ${sanitizers})
endif()

# The name has a digest of the sources, so that a clone never loads a library that is out of date.
# `_backend/library.py` computes the same.
foreach(source ${sources})
  file(SHA256 "${source}" digest)
  string(APPEND digests ${digest})
endforeach()
string(SHA256 digest ${digests})
string(SUBSTRING ${digest} 0 12 digest)
set_target_properties(kernels PROPERTIES PREFIX "" OUTPUT_NAME kernels-${digest} SUFFIX .so)
install(TARGETS kernels DESTINATION jaxreplay/_backend/native)
