# The rules are built into the command, so that it needs no file beside it.
file(GLOB rules CONFIGURE_DEPENDS *.rules)
set(table ${CMAKE_CURRENT_BINARY_DIR}/embedded_rules.c)
add_custom_command(OUTPUT ${table} DEPENDS ${rules} embed.cmake
                   COMMAND ${CMAKE_COMMAND} -DOUTPUT=${table} -P ${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake)
add_library(keel_rules STATIC ${table})
target_include_directories(keel_rules PRIVATE ${PROJECT_SOURCE_DIR}/src)
