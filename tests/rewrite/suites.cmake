add_suite(rewrite/rewrite)
