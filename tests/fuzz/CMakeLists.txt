set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/tests)
include_directories(${CMAKE_CURRENT_SOURCE_DIR})

add_library(fuzz_harness STATIC harness/fuzz.c harness/configuring.c harness/diagnosing.c)
target_link_libraries(fuzz_harness PUBLIC keel_diagnose)
add_library(fuzz_replay OBJECT harness/replay.c)
target_link_libraries(fuzz_replay PRIVATE keel_base)
add_library(fuzz_libfuzzer OBJECT harness/libfuzzer.c)
add_custom_target(fuzzers)

# fuzz_target(NAME [LIBRARIES ...] [WRAP FUNCTIONS...]): replay_NAME, and with KEEL_FUZZ also fuzz_NAME.
function(fuzz_target name)
  cmake_parse_arguments(PARSE_ARGV 1 ITS "" "" "LIBRARIES;WRAP")
  list(TRANSFORM ITS_WRAP PREPEND -Wl,--wrap=)
  file(GLOB sources CONFIGURE_DEPENDS ${name}.c ${name}/*.c)
  add_library(target_${name} OBJECT ${sources})
  target_link_libraries(target_${name} PUBLIC fuzz_harness ${ITS_LIBRARIES})
  target_link_options(target_${name} INTERFACE ${ITS_WRAP})

  keel_program(replay_${name} $<TARGET_OBJECTS:fuzz_replay> target_${name})
  file(GLOB seeds CONFIGURE_DEPENDS seeds/${name}/*)
  add_test(NAME replay_${name} COMMAND replay_${name} ${seeds})
  set_tests_properties(replay_${name} PROPERTIES TIMEOUT 300)
  if(KEEL_FUZZ)
    keel_program(fuzz_${name} $<TARGET_OBJECTS:fuzz_libfuzzer> target_${name} -fsanitize=fuzzer)
    add_dependencies(fuzzers fuzz_${name})
  endif()
endfunction()

set(world open access getaddrinfo posix_spawn_file_actions_adddup2 posix_spawnp)
set(starting pthread_create keel_rules_add_builtin keel_rules_free keel_search_create)

fuzz_target(control LIBRARIES keel_agent)
fuzz_target(settings WRAP ${world})
fuzz_target(mpi_conf WRAP ${world})
fuzz_target(logs WRAP ${starting} keel_search_destroy)
fuzz_target(rules WRAP ${starting})
fuzz_target(checkpoint LIBRARIES keel_checkpoint keel_job WRAP fsync keel_area_open)
fuzz_target(one_sided LIBRARIES keel_rma)
fuzz_target(pmi LIBRARIES keel_pmi
            WRAP clock_gettime accept4 connect keel_pmi_library_start keel_pmi_upcalls_on_question)
target_include_directories(target_pmi SYSTEM PRIVATE ${PMIX_INCLUDE_DIRS})
fuzz_target(link LIBRARIES keel_link keel_control)
fuzz_target(agent LIBRARIES keel_agent
            WRAP event_base_loop fsync kill pthread_create setenv socket usleep keel_helper_start
                 keel_memory_destroy keel_output_append keel_output_await_ends keel_output_catch_up
                 keel_output_start keel_output_tail keel_random_id keel_scribe_start keel_signals_catch
                 keel_signals_release keel_socket_accept keel_socket_listen keel_spawn keel_spawn_pipes
                 keel_stream_listen keel_ucx_open)
