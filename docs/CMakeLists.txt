# The installed manual has the checkout's layout, so that its relative links hold.
file(GLOB top_pages CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/*.md")
install(FILES ${top_pages} TYPE DOC)
install(DIRECTORY "${PROJECT_SOURCE_DIR}/docs" "${PROJECT_SOURCE_DIR}/samples" TYPE DOC
        PATTERN CMakeLists.txt EXCLUDE PATTERN *.cmake EXCLUDE)
install(CODE "set(checkout [==[${PROJECT_SOURCE_DIR}]==])
              set(manual [==[${CMAKE_INSTALL_DOCDIR}]==])"
        SCRIPT install_linked.cmake)
