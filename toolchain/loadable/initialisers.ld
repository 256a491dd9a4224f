/* For `cubist build --loadable`. The loader would run the initialisers of global variables where an
   exception ends the process. Under another name they are left for cubist.load to run. */
SECTIONS {
  .cubist_initialisers : ALIGN(8) {
    cubist_initialisers_begin = .;
    KEEP(*(SORT_BY_INIT_PRIORITY(.init_array.*) .init_array))
    cubist_initialisers_end = .;
  }
} INSERT BEFORE .dynamic;
