pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

file(GLOB unit_tests CONFIGURE_DEPENDS unit/test_*.c)
foreach(source ${unit_tests})
  get_filename_component(name ${source} NAME_WE)
  keel_program(${name} ${source} keel_agent keel_job keel_diagnose PkgConfig::CMOCKA)
  add_test(NAME ${name} COMMAND ${name})
  # conftest.py says why LeakSanitizer needs this.
  set_tests_properties(${name} PROPERTIES TIMEOUT 300 ENVIRONMENT LSAN_OPTIONS=intercept_tls_get_addr=0)
endforeach()

foreach(call open mkdir rename unlinkat rmdir write fsync)
  target_link_options(test_checkpoint PRIVATE -Wl,--wrap=${call})
endforeach()

# What the Python tests run as ranks. These see the public interface only.
foreach(name called collectives faulty lingering one_sided paced resumed scenes sharded)
  keel_program(${name} ${CMAKE_CURRENT_SOURCE_DIR}/programs/${name} keel Threads::Threads m)
endforeach()
# Its test builds it against an installation. This tells the linter how to read it.
keel_program(installed programs/installed.c keel)

pkg_check_modules(OPENMPI REQUIRED IMPORTED_TARGET ompi-c)
keel_program(with_mpi programs/with_mpi.c keel PkgConfig::OPENMPI)
keel_program(one_sided_mpi programs/one_sided_mpi.c keel PkgConfig::OPENMPI)
add_subdirectory(programs/mpi)

keel_program(comex_scenes ${CMAKE_CURRENT_SOURCE_DIR}/programs/comex comex)
keel_program(comex_openmpi programs/comex_with_mpi.c comex PkgConfig::OPENMPI)
keel_program(comex_mpich programs/comex_with_mpi.c comex ${MPICH_LIBRARY})
target_include_directories(comex_mpich SYSTEM PRIVATE ${MPICH_INCLUDE_DIRS})

keel_program(fencing programs/fencing.c)
target_include_directories(fencing SYSTEM PRIVATE ${PMIX_INCLUDE_DIRS})
target_link_libraries(fencing PRIVATE ${PMIX_LINK_LIBRARIES})

add_library(strict_fabric MODULE programs/strict_fabric.c)
target_include_directories(strict_fabric SYSTEM PRIVATE ${LIBFABRIC_INCLUDE_DIRS})
target_link_libraries(strict_fabric PRIVATE ${CMAKE_DL_LIBS})
target_compile_definitions(test_net PRIVATE STRICT_FABRIC="$<TARGET_FILE:strict_fabric>")
add_dependencies(test_net strict_fabric)

add_library(bad_disk MODULE programs/bad_disk.c)

# It goes into shells too, which have no sanitizer.
add_library(hung_disk MODULE programs/hung_disk.c)
target_compile_options(hung_disk PRIVATE -fno-sanitize=all)
target_link_options(hung_disk PRIVATE -fno-sanitize=all)
target_link_libraries(hung_disk PRIVATE ${CMAKE_DL_LIBS})

# Its malloc is called before a sanitizer has set itself up.
file(GLOB failing_sources CONFIGURE_DEPENDS programs/failing/*.c)
add_library(failing MODULE ${failing_sources})
target_compile_options(failing PRIVATE -fno-sanitize=all)
target_link_options(failing PRIVATE -fno-sanitize=all -static-libgcc)
target_link_libraries(failing PRIVATE ${CMAKE_DL_LIBS})
keel_program(faulty_small ${CMAKE_CURRENT_SOURCE_DIR}/programs/faulty keel m)
target_compile_definitions(faulty_small PRIVATE SMALL)
